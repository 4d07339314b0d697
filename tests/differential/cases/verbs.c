/* The public verbs: which operation each reaches, with what, and what it does before and after. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

static int give_operations(struct verbs_context *extended)
{
	set_operations(extended, 5);
	return 0;
}

/* One operation in five is missing, and one answer in four is a failure. */
static void prepare(enum returns returns)
{
	kernel.age = EVERYTHING;
	REQUIRE(verbs_open_device(pretend_device(), give_operations));
	operations_answer = (struct answer){ .error = one_in(4) ? ENOSPC : 0 };
	if (returns != A_POINTER)
		operations_answer.result = operations_answer.error;
	else if (!operations_answer.error)
		operations_answer.result = (intptr_t)new_object("result", sizeof(struct verbs_qp));
}

#define VERB(returns, name, ...)                        \
	BARE_CASE(name)                                 \
	{                                               \
		prepare(returns);                       \
		OBSERVE(returns, name, __VA_ARGS__);    \
	}
#define MAKES(...) VERB(A_POINTER, __VA_ARGS__)
#define DOES(...) VERB(AN_ERRNO, __VA_ARGS__)
#define ZEROED(type) ((struct type *)memset(NEW(type), 0, sizeof(struct type)))
#define WITH(object, field, value) ({ typeof(object) it = object; it->field = value; it; })
#define BYTES(size) allocate("bytes", size)
#define ACCESS (any32() & (0xff | IBV_ACCESS_RELAXED_ORDERING))
#define A_REGION WITH(AN(verbs_mr), type, one_in(3) ? below(4) : 0)

static struct ibv_cq_init_attr_ex *a_cq_attr(void)
{
	struct ibv_cq_init_attr_ex *attr = NEW(ibv_cq_init_attr_ex);

	attr->channel = MAYBE(a_channel());
	attr->wc_flags = some_of(IBV_CREATE_CQ_SUP_WC_FLAGS);
	return attr;
}

/* Only the exported verbs are here. The inline ones call the slots that verbs_set_ops shows. */
DOES(ibv_query_device, context, NEW(ibv_device_attr))
DOES(___ibv_query_port, context, below(256), NEW(ibv_port_attr))
MAKES(ibv_alloc_pd, context)
DOES(ibv_dealloc_pd, AN(ibv_pd))
MAKES(ibv_import_pd, context, any32())
VERB(NOTHING, ibv_unimport_pd, AN(ibv_pd))

MAKES(ibv_reg_mr_iova2, AN(ibv_pd), any64(), any32(), any64(), ACCESS)
MAKES(ibv_reg_dmabuf_mr, AN(ibv_pd), any64(), any32(), any64(), below(1000), ACCESS)
VERB(A_COUNT, ibv_rereg_mr, A_REGION, some_of(IBV_REREG_MR_FLAGS_SUPPORTED), AN(ibv_pd),
     MAYBE((void *)any64()), any32(), ONE_OF(0, ACCESS))
DOES(ibv_dereg_mr, A_REGION)
MAKES(ibv_import_mr, AN(ibv_pd), any32())
VERB(NOTHING, ibv_unimport_mr, A_REGION)
MAKES(ibv_import_dm, context, any32())
VERB(NOTHING, ibv_unimport_dm, AN(verbs_dm))

MAKES(ibv_create_cq, context, any32(), any64(), MAYBE(a_channel()), any32())
MAKES(ibv_create_cq_ex, context, a_cq_attr())
DOES(ibv_resize_cq, a_cq(), any32())
DOES(ibv_destroy_cq, a_cq())

MAKES(ibv_create_srq, AN(ibv_pd), NEW(ibv_srq_init_attr))
DOES(ibv_modify_srq, a_srq(), NEW(ibv_srq_attr), any32())
DOES(ibv_query_srq, a_srq(), NEW(ibv_srq_attr))
DOES(ibv_destroy_srq, a_srq())

MAKES(ibv_create_qp, AN(ibv_pd), ZEROED(ibv_qp_init_attr))
DOES(ibv_modify_qp, a_qp(), a_qp_attr(), any32())
DOES(ibv_query_qp, a_qp(), a_qp_attr(), any32(), NEW(ibv_qp_init_attr))
DOES(ibv_query_ece, a_qp(), NEW(ibv_ece))
DOES(ibv_set_ece, a_qp(), WITH(NEW(ibv_ece), vendor_id, below(4)))
DOES(ibv_attach_mcast, a_qp(), BYTES(16), below(1 << 16))
DOES(ibv_detach_mcast, a_qp(), BYTES(16), below(1 << 16))
DOES(ibv_destroy_qp, a_qp())
MAKES(ibv_create_ah, AN(ibv_pd), NEW(ibv_ah_attr))
DOES(ibv_destroy_ah, AN(ibv_ah))

#if RELEASE >= 59
MAKES(ibv_alloc_dmah, context, NEW(ibv_dmah_init_attr))
DOES(ibv_dealloc_dmah, AN(verbs_dmah))
#endif
#if RELEASE >= 62
VERB(A_COUNT, ibv_dm_export_dmabuf_fd, AN(verbs_dm))
DOES(ibv_query_port_speed, context, any32(), BYTES(8))
#endif
#if RELEASE >= 65
DOES(ibv_query_comp_cntr_caps, context, NEW(ibv_comp_cntr_caps))
MAKES(ibv_create_comp_cntr, context, NEW(ibv_comp_cntr_init_attr))
DOES(ibv_qp_attach_comp_cntr, a_qp(), AN(ibv_comp_cntr), NEW(ibv_qp_attach_comp_cntr_attr))
DOES(ibv_set_comp_cntr, AN(ibv_comp_cntr), any64())
DOES(ibv_set_err_comp_cntr, AN(ibv_comp_cntr), any64())
DOES(ibv_inc_comp_cntr, AN(ibv_comp_cntr), any64())
DOES(ibv_inc_err_comp_cntr, AN(ibv_comp_cntr), any64())
DOES(ibv_read_comp_cntr, AN(ibv_comp_cntr), BYTES(8))
DOES(ibv_read_err_comp_cntr, AN(ibv_comp_cntr), BYTES(8))
DOES(ibv_destroy_comp_cntr, AN(ibv_comp_cntr))
#endif

#define PROVIDER_HAS(slot) operation_at(verbs_get_ctx(context)->slot)

/* On any provider we know the flags and the answers of release 65. */
BARE_CASE(ibv_query_qp_data_in_order)
{
	prepare(A_COUNT);
	operations_answer.result = below(RELEASE >= 65 ? 4 : 2);
	OBSERVE(A_COUNT, ibv_query_qp_data_in_order, a_qp(), below(16), RELEASE >= 65 ? below(5) : 0);
}

BARE_CASE(ibv_qp_to_qp_ex)
{
	prepare(NOTHING);
	struct verbs_qp *qp = (void *)a_qp();

	if (!PROVIDER_HAS(create_qp_ex) && make_up_for(QP_OVERREAD))
		qp->comp_mask = 0;
	OBSERVE(A_POINTER, ibv_qp_to_qp_ex, qp);
}

/* OLDER_REGISTRATION */
#if RELEASE >= 64
MAKES(ibv_reg_mr_ex, AN(ibv_pd), WITH(NEW(ibv_mr_init_attr), comp_mask, below(32)))

BARE_CASE(ibv_alloc_buf)
{
	prepare(A_POINTER);
	void *buffer = BYTES(8);

	/* It gets an address that the library chooses. */
	if (!PROVIDER_HAS(alloc_buf))
		disregard(buffer, 8);
	OBSERVE(A_POINTER, ibv_alloc_buf, AN(ibv_pd), 1 + below(1 << 20), buffer);
}
#endif

/* A descriptor from which this event can be read. */
static int holding(const void *event, ssize_t size)
{
	int ends[2];

	REQUIRE(!pipe(ends) && write(ends[1], event, size) == size && !close(ends[1]));
	return ends[0];
}

BARE_CASE(ibv_get_async_event)
{
	struct ib_uverbs_async_event_desc event = {
		.element = 1 + below(1000), .event_type = below(IBV_EVENT_WQ_FATAL + 1),
	};
	int events;

	prepare(NOTHING);
	events = holding(&event, sizeof(event));
	REQUIRE(dup2(events, context->async_fd) >= 0 && !close(events));
	OBSERVE(A_COUNT, ibv_get_async_event, context, ZEROED(ibv_async_event));
}

BARE_CASE(ibv_get_cq_event)
{
	struct ibv_comp_channel *channel;

	prepare(NOTHING);
	channel = a_channel();
	channel->fd = holding(&(struct ib_uverbs_comp_event_desc){ (uintptr_t)a_cq() }, 8);
	OBSERVE(A_COUNT, ibv_get_cq_event, channel, BYTES(8), BYTES(8));
	close(channel->fd);
}
