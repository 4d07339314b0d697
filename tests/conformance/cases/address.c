/* ibv_init_ah_from_wc turns a received header around. */
#include "fixture/fakehca.h"
#include "fixture/network.h"

#include <netinet/ip.h>

enum { BTH = 0x1b, TRAFFIC_CLASS = 0x68, FLOW = 0x54321, HOPS = 33 };

static struct ibv_wc arrival = { .wc_flags = IBV_WC_GRH, .slid = 0x77, .sl = 5, .dlid_path_bits = 2 };

static struct ibv_grh ipv6_header(union ibv_gid to, uint8_t next)
{
	return (struct ibv_grh){
		.version_tclass_flow = htobe32(6 << 28 | TRAFFIC_CLASS << 20 | FLOW),
		.next_hdr = next, .hop_limit = HOPS, .sgid = gid_from("2001:db8::99"), .dgid = to,
	};
}

/* It fills the second half of the room. The first holds whatever was there before. */
static struct ibv_grh ipv4_header(union ibv_gid to, uint8_t stale)
{
	struct iphdr ip = { .version = 4, .ihl = 5, .tos = TRAFFIC_CLASS, .ttl = HOPS,
			    .protocol = IPPROTO_UDP, .saddr = htobe32(0xc0000263) };
	struct ibv_grh room;
	uint16_t words[10];
	uint32_t sum = 0;

	memcpy(&ip.daddr, &to.raw[12], 4);
	memcpy(words, &ip, sizeof(ip));
	for (size_t i = 0; i < COUNT(words); i++)
		sum += words[i];
	ip.check = ~(sum % 0xffff);
	memset(&room, stale, sizeof(room));
	memcpy((uint8_t *)&room + 20, &ip, sizeof(ip));
	return room;
}

static struct ibv_ah_attr expect_path(struct ibv_grh header, int port, int index, const char *sender)
{
	union ibv_gid from = gid_from(sender);
	struct ibv_ah_attr path;

	memset(&path, 0xee, sizeof(path));
	OK(ibv_init_ah_from_wc(context(), port, &arrival, &header, &path));
	CHECK(path.dlid == 0x77 && path.sl == 5 && path.src_path_bits == 2 && !path.static_rate);
	CHECK(path.port_num == port && path.is_global == 1);
	CHECK(path.grh.hop_limit == HOPS && path.grh.traffic_class == TRAFFIC_CLASS);
	CHECK_EQ(path.grh.sgid_index, index);
	CHECK_SAME(path.grh.dgid, from);
	return path;
}

/* The first GID of the port that is RoCE v2 and of this family. */
static struct ibv_gid_entry roce_gid(bool ipv4)
{
	struct ibv_gid_entry entry;

	for (int i = 0; i < dut()->port.gid_tbl_len && i < 32; i++)
		if (!ibv_query_gid_ex(context(), options.port, i, &entry, 0) &&
		    entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
		    !!IN6_IS_ADDR_V4MAPPED(entry.gid.raw) == ipv4)
			return entry;
	skip("needs a RoCE v2 GID");
}

CASE(without_a_header)
{
	struct ibv_grh unused = {};
	struct ibv_ah_attr path;

	arrival.wc_flags = 0;
	memset(&path, 0xee, sizeof(path));
	OK(ibv_init_ah_from_wc(context(), options.port, &arrival, &unused, &path));
	CHECK(path.dlid == 0x77 && path.sl == 5 && path.src_path_bits == 2);
	CHECK(path.port_num == options.port && !path.is_global && !path.static_rate);
}

CASE(infiniband)
{
	union ibv_gid gid;

	NEED(dut()->port.link_layer == IBV_LINK_LAYER_INFINIBAND, "needs InfiniBand");
	OK(ibv_query_gid(context(), options.port, 0, &gid));
	CHECK_EQ(expect_path(ipv6_header(gid, BTH), options.port, 0, "2001:db8::99").grh.flow_label, FLOW);
}

CASE(gid_beyond_holes, "ioctl noioctl")
{
	need_fakehca();
	expect_path(ipv6_header(gid_from("fe80::2fa:4e00:0:1052"), BTH), 2, 5, "2001:db8::99");
}

CASE(roce_ipv6, "ioctl noioctl")
{
	struct ibv_gid_entry to = roce_gid(false);
	struct ibv_grh header = ipv6_header(to.gid, IPPROTO_UDP);

	CHECK_EQ(expect_path(header, options.port, to.gid_index, "2001:db8::99").grh.flow_label, FLOW);
}

/* Stale bytes that look like IPv6 are told apart by the IPv4 checksum. */
CASE(roce_ipv4, "clean stale")
{
	struct ibv_gid_entry to = roce_gid(true);

	expect_path(ipv4_header(to.gid, variant("stale") ? 0x66 : 0), options.port, to.gid_index,
		    "192.0.2.99");
}

CASE(refused, "multicast multicast4 protocol version stranger")
{
	struct ibv_grh header = ipv6_header(gid_from(variant("multicast") ? "ff12::1" : "2001:db8::1:2"),
					    variant("protocol") ? IPPROTO_TCP : BTH);
	struct ibv_ah_attr path;

	context();
	if (variant("multicast4"))
		header = ipv4_header(gid_from("239.1.2.3"), 0);
	if (variant("version"))
		memset(&header, 0, sizeof(header));
	CHECK_EQ(ibv_init_ah_from_wc(context(), options.port, &arrival, &header, &path), -1);
	if (!variant("stranger"))
		CHECK_EQ(errno, variant("protocol") || variant("version") ? EPROTONOSUPPORT : EINVAL);
	CHECK(!ibv_create_ah_from_wc(new_pd(), &arrival, &header, options.port));
}
