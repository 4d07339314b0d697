/* Completion queues. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

CASE(ibv_cmd_create_cq)
{
	CALL(context, any32(), MAYBE(a_channel()), any32(), NEW(ibv_cq), OR_NONE(CMD(create_cq)),
	     METHOD_RESP(create_cq_resp));
}

static struct ibv_cq_init_attr_ex *an_init_attr(void)
{
	struct ibv_cq_init_attr_ex *attr = NEW(ibv_cq_init_attr_ex);

	attr->channel = MAYBE(a_channel());
	attr->comp_mask = some_of(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD);
	attr->wc_flags &= any32();
	return attr;
}

/* The flags: 1 says that the driver ignores timestamps, 2 and 4 that it has made the ring itself. */
#if RELEASE >= 59
static struct verbs_create_cq_prov_attr *a_ring(void)
{
	struct verbs_create_cq_prov_attr *ring = NEW(verbs_create_cq_prov_attr);

	ring->fd = below(1000);
	return one_in(6) ? NULL : ring;
}
#define ATTRIBUTES an_init_attr(), a_ring()
#define FLAGS (below(2) | ONE_OF(0, 0, 0, 0, 2, 4, 6))
#else
#define ATTRIBUTES an_init_attr()
#define FLAGS below(2)
#endif
#define EXTENDED_ARGUMENTS                                                        \
	context, ATTRIBUTES, NEW(ibv_cq_ex), OR_NONE(CMD_EX(ex_create_cq)),       \
		METHOD_RESP_EX(ex_create_cq_resp), FLAGS

CASE(ibv_cmd_create_cq_ex)
{
	CALL(EXTENDED_ARGUMENTS);
}

#if RELEASE >= 53
CASE(ibv_cmd_create_cq_ex2)
{
	CALL(EXTENDED_ARGUMENTS, CHAIN(CQ, CQ_CREATE));
}
#endif

CASE(verbs_init_cq)
{
	CALL_FOR(NOTHING, NEW(ibv_cq), context, MAYBE(a_channel()), any64());
}

CASE(ibv_cmd_resize_cq)
{
	CALL(a_cq(), any32(), CMD(resize_cq), RESP(resize_cq_resp));
}

CASE(ibv_cmd_modify_cq)
{
	struct ibv_modify_cq_attr *attr = NEW(ibv_modify_cq_attr);

	attr->attr_mask = some_of(IBV_CQ_ATTR_MODERATE);
	CALL(a_cq(), attr, CMD_EX(ex_modify_cq));
}

CASE(ibv_cmd_req_notify_cq)
{
	CALL(a_cq(), ONE_OF(0, 1, 256));
}

static void count_completions(void *bytes, size_t size)
{
	struct ib_uverbs_poll_cq_resp *reply = bytes;

	reply->count %= (size - sizeof(*reply)) / CORE(wc) + 1;
}

CASE(ibv_cmd_poll_cq)
{
	int room = below(9);

	kernel.shape_reply = count_completions;
	if (!room && make_up_for(EMPTY_POLL))
		puts("returns 0");
	else
		CALL_FOR(A_COUNT, a_cq(), room, allocate("completions", room * sizeof(struct ibv_wc)));
}
