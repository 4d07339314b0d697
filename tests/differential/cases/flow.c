/* Flow rules and their actions. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define MOST_SPECS 6
#define SPEC(type, name) IBV_FLOW_SPEC_##type, sizeof(struct ibv_flow_spec_##name)

static const struct kind {
	uint32_t type;
	uint16_t size;
	/* How much of the filter the kernel knows, if a caller's may be longer. */
	uint16_t known;
} kinds[] = {
	{ SPEC(ETH, eth), 0 },
	{ SPEC(IPV4, ipv4), 0 },
	{ SPEC(IPV4_EXT, ipv4_ext), 12 },
	{ SPEC(IPV6, ipv6), 39 },
	{ SPEC(ESP, esp), 0 },
	{ SPEC(TCP, tcp_udp), 0 },
	{ SPEC(UDP, tcp_udp), 0 },
	{ SPEC(MPLS, mpls), 0 },
	{ SPEC(GRE, gre), 0 },
	{ SPEC(VXLAN_TUNNEL, tunnel), 4 },
	{ SPEC(ACTION_TAG, action_tag), 0 },
	{ SPEC(ACTION_DROP, action_drop), 0 },
	{ SPEC(ACTION_HANDLE, action_handle), 0 },
	{ SPEC(ACTION_COUNT, counter_action), 0 },
};

/* Makes the random bytes at `at` a specification, which need not be aligned. Returns its size. */
static size_t write_spec(uint8_t *at)
{
	const struct kind *kind = &kinds[below(COUNT(kinds))];
	bool has_inner_form = kind->type <= IBV_FLOW_SPEC_UDP || kind->type == IBV_FLOW_SPEC_MPLS;
	struct ibv_flow_spec spec;

	memcpy(&spec, at, sizeof(spec));
	spec.hdr.type = kind->type | (one_in(has_inner_form ? 3 : 30) ? IBV_FLOW_SPEC_INNER : 0);
	spec.hdr.size = kind->size + (kind->known && one_in(3) ? ONE_OF(-8, 8, 8, 16) : 0);
	if (kind->type == IBV_FLOW_SPEC_ACTION_HANDLE)
		spec.handle.action = &AN(verbs_flow_action)->base;
	if (kind->type == IBV_FLOW_SPEC_ACTION_COUNT)
		spec.flow_count.counters = &AN(verbs_counters)->base;
	if (one_in(60))
		spec.hdr.type = 0x77;
	memcpy(at, &spec, sizeof(spec));

	/* The mask ends the specification, and should select nothing that the kernel does not know. */
	int unknown = (spec.hdr.size - (int)sizeof(spec.hdr)) / 2 - kind->known;

	if (kind->known && unknown > 0 && !one_in(8))
		memset(at + spec.hdr.size - unknown, 0, unknown);
	return spec.hdr.size;
}

CASE(ibv_cmd_create_flow)
{
	struct ibv_flow_attr *attr =
		allocate("rule", sizeof(*attr) + MOST_SPECS * (sizeof(struct ibv_flow_spec) + 16));
	size_t size = driver_data.in & ~7;

	attr->comp_mask = 0;
	attr->num_of_specs = below(MOST_SPECS + 1);
	attr->size = sizeof(*attr);
	for (int i = 0; i < attr->num_of_specs; i++)
		attr->size += write_spec((uint8_t *)attr + attr->size);
	CALL(a_qp(), NEW(ibv_flow), attr, size ? allocate("driver's data", size) : NULL, size);
}

static struct ibv_flow_action_esp_attr *an_esp_attr(void)
{
	struct ibv_flow_action_esp_attr *attr = NEW(ibv_flow_action_esp_attr);

	attr->esp_attr = MAYBE(NEW(ibv_flow_action_esp));
	attr->esp_encap = MAYBE(NEW(ibv_flow_action_esp_encap));
	attr->keymat_proto = below(256);
	attr->keymat_len = ONE_OF(8, 56);
	attr->keymat_ptr = MAYBE(allocate("key", attr->keymat_len));
	attr->replay_proto = below(256);
	attr->replay_len = ONE_OF(4, 12);
	attr->replay_ptr = MAYBE(allocate("replay window", attr->replay_len));
	attr->comp_mask = some_of(IBV_FLOW_ACTION_ESP_MASK_ESN);
	return attr;
}

CASE(ibv_cmd_create_flow_action_esp)
{
	CALL(context, an_esp_attr(), NEW(verbs_flow_action), CHAIN(FLOW_ACTION, FLOW_ACTION_ESP_CREATE));
}

CASE(ibv_cmd_modify_flow_action_esp)
{
	CALL(AN(verbs_flow_action), an_esp_attr(), CHAIN(FLOW_ACTION, FLOW_ACTION_ESP_MODIFY));
}
