/* What the kernel says of the device and its ports. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define REPLY_UP_TO(field) offsetof(struct ib_uverbs_ex_query_device_resp, field)
#define UP_TO(field) offsetof(struct ibv_device_attr_ex, field)

/* Older kernels stop sooner. */
static void state_length(void *bytes, size_t size)
{
	static const size_t ends[] = {
		REPLY_UP_TO(odp_caps), REPLY_UP_TO(timestamp_mask), REPLY_UP_TO(device_cap_flags_ex),
		REPLY_UP_TO(rss_caps), REPLY_UP_TO(raw_packet_caps), REPLY_UP_TO(tm_caps),
		REPLY_UP_TO(cq_moderation_caps), REPLY_UP_TO(max_dm_size), REPLY_UP_TO(xrc_odp_caps),
	};
	struct ib_uverbs_ex_query_device_resp *reply = bytes;

	if (size >= sizeof(*reply)) {
		uint32_t choice = reply->response_length % (2 * COUNT(ends));

		reply->response_length = choice < COUNT(ends) ? ends[choice] : sizeof(*reply);
	}
}

CASE(ibv_cmd_query_device_any)
{
	size_t oldest = sizeof(struct ibv_device_attr), newest = sizeof(struct ibv_device_attr_ex);
	size_t size = ONE_OF(newest, newest, newest, newest + 8, oldest, oldest - 8,
			     UP_TO(completion_timestamp_mask), UP_TO(rss_caps), UP_TO(tm_caps),
			     UP_TO(max_dm_size), UP_TO(phys_port_cnt_ex));
	struct ibv_query_device_ex_input *input = NEW(ibv_query_device_ex_input);
	size_t *reply_size = allocate("reply's size", sizeof(size_t));
	void *attr = allocate("attributes", size), *reply = NULL;
	struct ibv_device_attr_ex mask;

	input->comp_mask = some_of(0);
	*reply_size = CORE(ex_query_device_resp) + (driver_data.out & ~7);
	if (!driver_data.omitted) {
		reply = allocate("reply", *reply_size);
		memset(reply, 0, CORE(ex_query_device_resp)); /* RESULTS_LEFT_UNSET */
	}
	/* The classic command carries no private data. */
	kernel.unwritten = reply && size > oldest && one_in(3) ? below((driver_data.out & ~7) + 1) : 0;
	kernel.shape_reply = state_length;
	memset(&mask, 0xff, sizeof(mask));
	__builtin_clear_padding(&mask);
	disregard_zeros(attr, (void *)&mask, size < newest ? size : newest);
	/* RESULTS_LEFT_UNSET, where the classic command steps in. */
	if (kernel.failures && size >= newest)
		disregard((char *)attr + UP_TO(phys_port_cnt_ex), sizeof(mask.phys_port_cnt_ex));
	CALL(context, MAYBE(input), attr, size, reply, reply ? reply_size : NULL);
}

CASE(ibv_cmd_query_port)
{
	struct ibv_port_attr *attr = PADDED_NEW(ibv_port_attr);
	size_t oldest = offsetof(typeof(*attr), port_cap_flags2);

	memset((char *)attr + oldest, 0, sizeof(*attr) - oldest); /* RESULTS_LEFT_UNSET */
	CALL(context, below(256), attr, QUERY_CMD(query_port));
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
