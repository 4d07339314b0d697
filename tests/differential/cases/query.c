/* What the kernel says of the device and its ports. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

static void state_length(void *bytes, size_t size)
{
	struct ib_uverbs_ex_query_device_resp *reply = bytes;
	size_t oldest = offsetof(typeof(*reply), odp_caps);

	/* Older kernels stop at any field. */
	if (size >= sizeof(*reply))
		reply->response_length = reply->response_length % 2 ?
			sizeof(*reply) : oldest + (reply->response_length % (sizeof(*reply) - oldest) & ~3);
}

CASE(ibv_cmd_query_device_any)
{
	size_t oldest = sizeof(struct ibv_device_attr), newest = sizeof(struct ibv_device_attr_ex);
	size_t size = ONE_OF(newest, newest, newest, newest + 8, oldest, oldest - 8,
			     oldest + below((newest - oldest) / 4) * 4);
	struct ibv_query_device_ex_input *input = NEW(ibv_query_device_ex_input);
	size_t *reply_size = allocate("reply's size", sizeof(size_t));
	void *reply = NULL;

	input->comp_mask = some_of(0);
	*reply_size = CORE(ex_query_device_resp) + (driver_data.out & ~7);
	if (!driver_data.omitted)
		reply = new_reply(CORE(ex_query_device_resp), *reply_size);
	/* The classic command carries no private data. */
	kernel.unwritten *= size > oldest;
	kernel.shape_reply = state_length;
	CALL(context, MAYBE(input), allocate("attributes", size), size, reply,
	     reply ? reply_size : NULL);
}

CASE(ibv_cmd_query_port)
{
	CALL(context, below(256), NEW(ibv_port_attr), CMD(query_port));
}

static void state_type(void *reply, size_t size)
{
	if (size == sizeof(struct ibv_gid_entry))
		((struct ibv_gid_entry *)reply)->gid_type %= IBV_GID_TYPE_ROCE_V2 + 1;
}

CASE(ibv_query_gid_type)
{
	/* Without the method, the answer comes from sysfs. */
	set_device_file("ports/1/gids/2", "fe80:0000:0000:0000:0123:4567:89ab:cdef\n");
	set_device_file("ports/1/gid_attrs/types/2", "RoCE v2\n");
	kernel.shape_reply = state_type;
	CALL_FOR(A_COUNT, context, 1, 2, allocate("type", sizeof(int)));
}

#if RELEASE >= 62
CASE(ibv_cmd_query_port_speed)
{
	CALL(context, any32(), allocate("speed", sizeof(uint64_t)));
}
#endif
