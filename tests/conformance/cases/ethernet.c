/* RoCE addressing on a real Ethernet segment, which the case builds. */
#include "fixture/network.h"
#include "fixture/reply.h"

#include <net/if.h>

static const struct segment {
	const char *near, *far, *interface;
	uint16_t vlan;
} segments[] = {
	{ "198.51.100.1", "198.51.100.2", NEAR_END, 0xffff },
	{ "2001:db8:1::1", "2001:db8:1::2", NEAR_END, 0xffff },
	{ "198.51.100.129", "198.51.100.130", NEAR_VLAN, VLAN_ID },
	{ "2001:db8:77::1", "2001:db8:77::2", NEAR_VLAN, VLAN_ID },
};

static int index_of(const struct segment *segment)
{
	struct ibv_gid_entry entry;

	doing("%s", segment->near);
	EVENTUALLY(find_gid(gid_from(segment->near), &entry) >= 0);
	CHECK_EQ(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
	CHECK_EQ(entry.ndev_ifindex, if_nametoindex(segment->interface));
	return entry.gid_index;
}

static int resolve(int index, const char *address, uint8_t mac[6], uint16_t *vlan)
{
	struct ibv_ah_attr path = {
		.port_num = 1, .is_global = 1, .grh = { .sgid_index = index, .dgid = gid_from(address) },
	};

	return ibv_resolve_eth_l2_from_gid(context(), &path, mac, vlan);
}

/* First with an empty neighbour table, then from it. */
CASE(resolve_neighbours)
{
	build_network();
	for (size_t i = 0; i < COUNT(segments); i++) {
		uint8_t mac[6] = {}, again[6] = {};
		uint16_t vlan = 0;

		OK(resolve(index_of(&segments[i]), segments[i].far, mac, &vlan));
		CHECK_SAME(mac, far_mac);
		CHECK_EQ(vlan, segments[i].vlan);
		OK(resolve(index_of(&segments[i]), segments[i].far, again, NULL));
		CHECK_SAME(again, far_mac);
	}
}

CASE(resolve_nobody)
{
	uint8_t mac[6];

	build_network();
	CHECK_EQ(resolve(index_of(&segments[0]), "198.51.100.3", mac, NULL), -EHOSTUNREACH);
}

CASE(reply_on_each_segment, "ud")
{
	build_network();
	for (size_t i = 0; i < COUNT(segments); i++) {
		options.gid_index = index_of(&segments[i]);
		send_and_reply(connected_pair((struct shape){}));
	}
}

CASE(gid_table_follows_addresses, "ioctl noioctl")
{
	struct ibv_gid_entry entry;
	struct ibv_async_event event;
	int removed;

	build_network();
	for (size_t i = COUNT(segments); i--;)
		removed = index_of(&segments[i]);
	shell("ip address delete 198.51.100.1/25 dev " NEAR_END);
	event = expect_event(IBV_EVENT_GID_CHANGE);
	CHECK_EQ(event.element.port_num, 1);
	ibv_ack_async_event(&event);
	EVENTUALLY(ibv_query_gid_ex(context(), 1, removed, &entry, 0) == ENODATA);
	index_of(&segments[2]);
}
