/* Work requests that go through the kernel. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

static uint32_t refused;

static void name_refused_request(void *reply, size_t size)
{
	memcpy(reply, &refused, size);
}

/* Chooses how long the list is, and which of it a failing kernel blames, counting from 1. */
static int plan_list(void)
{
	int count = ONE_OF(1, 1, 2, 3, 5, 40);

	refused = kernel.failures ? below(count + 1) : 0;
	kernel.replies_on_failure = refused;
	kernel.shape_reply = name_refused_request;
	return count;
}

#define PREPEND(list, type)                                                               \
	({                                                                                \
		struct type *added = NEW(type);                                           \
		added->next = list;                                                       \
		added->num_sge = below(4);                                                \
		added->sg_list = allocate("entries", added->num_sge * CORE(sge));         \
		list = added;                                                             \
	})

CASE(ibv_cmd_post_send)
{
	struct ibv_qp *qp = a_qp();
	struct ibv_send_wr *list = NULL;

	for (int count = plan_list(); count; count--) {
		PREPEND(list, ibv_send_wr)->opcode = below(IBV_WR_ATOMIC_WRITE + 1);
		if (qp->qp_type == IBV_QPT_UD)
			list->wr.ud.ah = AN(ibv_ah);
	}
	CALL(qp, list, allocate("bad request", sizeof(list)));
}

static void post_receives(void *queue)
{
	struct ibv_recv_wr *list = NULL;

	for (int count = plan_list(); count; count--)
		PREPEND(list, ibv_recv_wr);
	CALL(queue, list, allocate("bad request", sizeof(list)));
}

CASE(ibv_cmd_post_recv)
{
	post_receives(a_qp());
}

CASE(ibv_cmd_post_srq_recv)
{
	post_receives(a_srq());
}
