#include "harness/intended.h"
#include "pretend/kernel.h"
#include "pretend/provider.h"

struct driver_data driver_data;

void choose_driver_data(void)
{
	/* Up to 8 bytes travel inside an attribute, and more behind a pointer. */
	driver_data = (struct driver_data){
		.in = ONE_OF(0, 0, 4, 8, 12, 16, 88, 1000),
		.out = ONE_OF(0, 0, 4, 8, 12, 16, 88, 1000),
		.omitted = one_in(8),
	};
}

void *new_command(size_t core, size_t size)
{
	void *command = allocate("command", size);

	if (make_up_for(UNUSED_FIELDS_SENT))
		memset(command, 0, core);
	if (make_up_for(COMMAND_OVERWRITTEN))
		disregard(command, core);
	return command;
}

void *new_reply(size_t core, size_t size)
{
	void *reply = allocate("reply", size);

	/* The driver in an older kernel knows only the start of its reply. */
	kernel.unwritten = one_in(3) ? below(size - core + 1) : 0;
	if (kernel.failures && make_up_for(BUFFERS_USED_AS_SCRATCH))
		disregard(reply, core);
	return reply;
}

void *new_method_reply(size_t core, size_t size)
{
	void *reply = new_reply(core, size);

	if (make_up_for(BUFFERS_USED_AS_SCRATCH))
		disregard(reply, core);
	return reply;
}

static struct ib_uverbs_attr new_attribute(uint16_t number)
{
	enum attribute_kind kind = below(KINDS);
	struct ib_uverbs_attr attr = {
		.attr_id = FIRST_DRIVER_ATTRIBUTE + number * KINDS + kind,
		.flags = one_in(3) ? UVERBS_ATTR_F_MANDATORY : 0,
	};

	if (kind == HANDLE)
		attr.data = any32();
	if (kind == INPUT || kind == OUTPUT) {
		attr.len = ONE_OF(1, 4, 8, 9, 40);
		attr.data = (uintptr_t)allocate("attribute's data", attr.len);
	}
	if (kind == INPUT) {
		attr.attr_data.enum_data.elem_id = below(3);
		if (attr.len <= sizeof(attr.data))
			attr.data = any64();
	}
	return attr;
}

struct ibv_command_buffer *new_attributes(uint16_t object, uint16_t method,
					  struct ibv_command_buffer *next, size_t spare)
{
	size_t count = one_in(10) ? 24 : below(4), first = 0;
	struct ibv_command_buffer *block =
		allocate("attributes", sizeof(*block) + (count + spare) * CORE(attr));

	for (struct ibv_command_buffer *other = next; other; other = other->next)
		first += other->unused - other->header.attrs;
	*block = (struct ibv_command_buffer){
		.next = next,
		.unused = block->header.attrs + count,
		.end = block->header.attrs + count + spare,
		.driver_data_index = { 0xff, 0xff },
		.needs_ioctl = one_in(10),
		.header = { .object_id = object, .method_id = method },
	};
	for (size_t i = 0; i < count; i++)
		block->header.attrs[i] = new_attribute(first + i);
	return block;
}

struct ibv_command_buffer *chain(uint16_t object, uint16_t method)
{
	struct ibv_command_buffer *first = NULL;

	for (int blocks = below(3); blocks; blocks--)
		first = new_attributes(object, method, first, below(3));
	return first;
}

void *new_object(const char *label, size_t size)
{
	struct ibv_context **object = allocate(label, size);

	*object = context;
	return object;
}

struct ibv_flow *a_flow(void)
{
	struct ibv_flow *flow = NEW(ibv_flow);

	flow->context = context;
	return flow;
}

struct ibv_comp_channel *a_channel(void)
{
	struct ibv_comp_channel *channel = AN(ibv_comp_channel);

	channel->fd = below(1000);
	channel->refcnt = 1 + below(1000);
	return channel;
}

#define WITH_LOCK(object)                                 \
	({                                                \
		typeof(object) queue = object;            \
		pthread_mutex_init(&queue->mutex, NULL);  \
		pthread_cond_init(&queue->cond, NULL);    \
		queue;                                    \
	})

struct ibv_cq *a_cq(void)
{
	struct ibv_cq *cq = WITH_LOCK(AN(ibv_cq));

	cq->channel = MAYBE(a_channel());
	return cq;
}

struct ibv_qp *a_qp(void)
{
	struct ibv_qp *qp = WITH_LOCK((struct ibv_qp *)AN(verbs_qp));

	qp->qp_type = ONE_OF(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND, IBV_QPT_DRIVER);
	qp->state = below(IBV_QPS_UNKNOWN);
	return qp;
}

struct ibv_srq *a_srq(void)
{
	return WITH_LOCK((struct ibv_srq *)AN(verbs_srq));
}

struct ibv_wq *a_wq(void)
{
	return WITH_LOCK(AN(ibv_wq));
}

struct ibv_qp_attr *a_qp_attr(void)
{
	struct ibv_qp_attr *attr = NEW(ibv_qp_attr);

	/* The kernel has a byte for each. */
	attr->qp_state = below(256);
	attr->cur_qp_state = below(256);
	attr->path_mtu = below(256);
	attr->path_mig_state = below(256);
	return attr;
}
