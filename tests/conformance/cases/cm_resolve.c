/* From an address to a device, and from there to a path. */
#include "fixture/cm.h"
#include "fixture/fakehca.h"
#include "fixture/network.h"

static bool port_has_gid(const union ibv_gid *gid)
{
	struct ibv_gid_entry entry;

	return find_gid(*gid, &entry) >= 0;
}

CASE(address, "ipv4 ipv6 linklocal gid")
{
	struct sockaddr *address = own_address(), *destination = with_port(address, 7471);
	struct rdma_cm_id *id = new_id();
	struct rdma_ib_addr *ib = &id->route.addr.addr.ibaddr;

	OK(rdma_resolve_addr(id, variant("gid") ? address : NULL, destination, WAIT_MS));
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(id->verbs && id->pd && id->pd->context == id->verbs);
	CHECK_STR(id->verbs->device->name, context()->device->name);
	CHECK_EQ(id->port_num, options.port);
	CHECK_ADDRESS(rdma_get_peer_addr(id), destination);
	CHECK_EQ(ntohs(rdma_get_dst_port(id)), 7471);
	CHECK(rdma_get_src_port(id));
	CHECK_ADDRESS(rdma_get_local_addr(id), with_port(address, ntohs(rdma_get_src_port(id))));
	CHECK_EQ(id->route.num_paths, 0);
	if (is_iwarp())
		return;
	CHECK(port_has_gid(&ib->sgid));
	CHECK_SAME(ib->dgid, ib->sgid);
	CHECK(is_roce() || ib->pkey == 0xffff);
}

CASE(route, "ipv4 ipv6 gid")
{
	struct rdma_cm_id *id = routed_id(with_port(reachable_address(), 7471));
	struct ibv_sa_path_rec *path = id->route.path_rec;

	CHECK_EQ(id->route.num_paths, !is_iwarp());
	if (is_iwarp())
		return;
	CHECK_SAME(path->sgid, id->route.addr.addr.ibaddr.sgid);
	CHECK_SAME(path->dgid, id->route.addr.addr.ibaddr.dgid);
	CHECK_EQ(path->pkey, 0xffff);
	CHECK_EQ(path->mtu, dut()->port.active_mtu);
	CHECK(path->reversible);
	if (is_roce())
		return;
	CHECK_EQ(ntohs(path->slid), dut()->port.lid);
	CHECK_EQ(ntohs(path->dlid), dut()->port.lid);
}

CASE(source_is_kept, "given bound")
{
	struct sockaddr *address = own_address(), *source;
	struct rdma_cm_id *id = bound_id(address);

	source = with_port(address, ntohs(rdma_get_src_port(id)));
	if (variant("given")) {
		release(id);
		id = new_id();
	}
	OK(rdma_resolve_addr(id, variant("given") ? source : NULL, with_port(address, 7471), WAIT_MS));
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK_ADDRESS(rdma_get_local_addr(id), source);
}

/* A path that the caller supplies stands for the subnet administrator's answer. */
CASE(given_path, "gid")
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *id = new_id();
	struct ibv_path_data data = {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = { .pkey = 0xffff, .reversible_numpath = 0x81, .qosclass_sl = htons(3),
			  .mtu = 0x80 | IBV_MTU_1024, .rate = 0x80 | IBV_RATE_10_GBPS,
			  .packetlifetime = 0x80 | 12 },
	};

	OK(rdma_resolve_addr(id, address, with_port(address, 7471), WAIT_MS));
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	data.path.sgid = data.path.dgid = id->route.addr.addr.ibaddr.sgid;
	data.path.slid = data.path.dlid = htons(dut()->port.lid);
	FAILS_WITH(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data) - 1),
		   -1, EINVAL);
	OK(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data)));
	await(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	CHECK_EQ(id->route.num_paths, 1);
	CHECK_SAME(id->route.path_rec->dgid, data.path.dgid);
	CHECK_EQ(id->route.path_rec->dlid, data.path.dlid);
	CHECK_EQ(id->route.path_rec->mtu, IBV_MTU_1024);
	CHECK_EQ(id->route.path_rec->sl, 3);
	CHECK_EQ(id->route.path_rec->packet_life_time, 12);
}

CASE(no_path_record, "gid")
{
	struct rdma_cm_id *id;

	need_fakehca();
	id = new_id();
	OK(rdma_resolve_addr(id, own_address(), with_port(own_address(), 7471), WAIT_MS));
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, 100));
	await_status(id, RDMA_CM_EVENT_ROUTE_ERROR, SOME_ERROR);
	CHECK_EQ(id->route.num_paths, 0);
}

CASE(steps_out_of_order)
{
	struct sockaddr *destination = with_port(reachable_address(), 7471);
	struct rdma_cm_id *id = new_id();

	FAILS_WITH(rdma_resolve_addr(id, NULL, NULL, WAIT_MS), -1, EINVAL);
	FAILS_WITH(rdma_disconnect(id), -1, EINVAL);
	OK(rdma_resolve_addr(id, NULL, destination, WAIT_MS));
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	FAILS_WITH(rdma_resolve_addr(id, NULL, destination, WAIT_MS), -1, EINVAL);
	FAILS_WITH(rdma_connect(id, terms(0)), -1, EINVAL);
	FAILS_WITH(rdma_listen(id, 1), -1, EINVAL);
	OK(rdma_resolve_route(id, WAIT_MS));
	await(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	FAILS_WITH(rdma_resolve_route(id, WAIT_MS), -1, EINVAL);
	expect_silence(id->channel);
}

CASE(route_before_address)
{
	own_address();
	FAILS_WITH(rdma_resolve_route(new_id(), WAIT_MS), -1, EINVAL);
}

static long packets_sent_on_the_near_end(void)
{
	FILE *file = fopen("/sys/class/net/" NEAR_END "/statistics/tx_packets", "r");
	long count;

	CHECK(file && fscanf(file, "%ld", &count) == 1);
	fclose(file);
	return count;
}

/* The kernel asks the link for the neighbour, and shm0 asks nobody. */
CASE(absent_neighbour)
{
	struct rdma_cm_id *id;

	need_lab();
	own_address();
	build_quiet_link();
	id = new_id();
	OK(rdma_resolve_addr(id, NULL, with_port(parse_address("198.51.100.2"), 7471), QUIET_MS));
	await_status(id, RDMA_CM_EVENT_ADDR_ERROR, SOME_ERROR);
	CHECK(!id->verbs);
	sleep_ms(QUIET_MS);
	CHECK_EQ(packets_sent_on_the_near_end() > 0, is_kernel_device());
}
