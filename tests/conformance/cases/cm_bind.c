/* Who may have which address and port. */
#include "fixture/cm.h"
#include "fixture/network.h"
#include "fixture/process.h"

static uint16_t source_port(struct rdma_cm_id *id)
{
	return ntohs(rdma_get_src_port(id));
}

/* The kernel counts the loopback as a wildcard, and a wildcard's conflicts have their own errno. */
static int conflict_on(const struct sockaddr *address)
{
	return is_loopback(address) ? EADDRNOTAVAIL : EADDRINUSE;
}

CASE(new_id, "tcp udp ipoib ib")
{
	enum rdma_port_space space = variant("tcp") ? RDMA_PS_TCP : variant("udp") ? RDMA_PS_UDP :
				     variant("ib") ? RDMA_PS_IB : RDMA_PS_IPOIB;
	struct sockaddr *address = wildcard(own_address()->sa_family);
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *id;

	OK(rdma_create_id(channel, &id, &space, space));
	own_id(id);
	CHECK(id->channel == channel && id->context == &space && !id->verbs && !id->qp);
	CHECK_EQ(id->ps, space);
	CHECK_EQ(id->qp_type, variant("udp") || variant("ipoib") ? IBV_QPT_UD : IBV_QPT_RC);
	CHECK(!rdma_get_src_port(id) && !rdma_get_dst_port(id));
	OK(rdma_bind_addr(id, address));
	CHECK(source_port(id) >= 1024);
}

CASE(one_address, "ipv4 ipv6 linklocal gid")
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *id = bound_id(address);

	CHECK(source_port(id) >= 1024);
	CHECK_ADDRESS(rdma_get_local_addr(id), with_port(address, source_port(id)));
	CHECK(source_port(bound_id(address)) != source_port(id));
	if (is_loopback(address))
		return;
	CHECK(id->verbs && id->pd && id->pd->context == id->verbs);
	CHECK_STR(id->verbs->device->name, context()->device->name);
	CHECK_EQ(id->port_num, options.port);
}

CASE(wildcard_has_no_device, "ipv4 ipv6")
{
	struct sockaddr *address = wildcard(own_address()->sa_family);
	struct rdma_cm_id *id = listening_id(address);

	CHECK(!id->verbs && source_port(id));
	CHECK_ADDRESS(rdma_get_local_addr(id), with_port(address, source_port(id)));
}

CASE(listening_binds)
{
	struct sockaddr *address = wildcard(own_address()->sa_family);
	struct rdma_cm_id *id = new_id();

	OK(rdma_listen(id, 0));
	CHECK(source_port(id));
	CHECK_ADDRESS(rdma_get_local_addr(id), with_port(address, source_port(id)));
}

CASE(port_is_taken_until_destroyed, "ipv4 ipv6 loopback")
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *holder = bound_id(address), *other = new_id();
	uint16_t port = source_port(holder);

	FAILS_WITH(rdma_bind_addr(other, with_port(address, port)), -1, conflict_on(address));
	FAILS_WITH(rdma_bind_addr(new_id(), with_port(wildcard(address->sa_family), port)), -1,
		   EADDRNOTAVAIL);
	release(holder);
	OK(rdma_bind_addr(other, with_port(address, port)));
	CHECK_EQ(source_port(other), port);
}

CASE(port_is_taken_until_its_process_dies)
{
	bool parent = split_process();
	struct sockaddr *address = own_address();
	uint16_t port = parent ? 0 : source_port(listening_id(address));

	share(!parent, &port, sizeof(port));
	if (!parent)
		pause();
	FAILS_WITH(rdma_bind_addr(new_id(), with_port(address, port)), -1, conflict_on(address));
	kill_child();
	listening_id(with_port(address, port));
}

CASE(port_spaces_are_apart)
{
	struct rdma_cm_id *stream = bound_id(own_address()), *datagram;

	OK(rdma_create_id(stream->channel, &datagram, NULL, RDMA_PS_UDP));
	OK(rdma_bind_addr(own_id(datagram), rdma_get_local_addr(stream)));
	CHECK_EQ(source_port(datagram), source_port(stream));
}

static struct rdma_cm_id *id_with(int option, int value)
{
	struct rdma_cm_id *id = new_id();

	OK(set_flag(id, option, value));
	return id;
}

/* Ids that all ask for it share a port, until one of them listens. */
CASE(reuse)
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *first = id_with(RDMA_OPTION_ID_REUSEADDR, 1);
	struct rdma_cm_id *second = id_with(RDMA_OPTION_ID_REUSEADDR, 1);

	OK(rdma_bind_addr(first, address));
	address = with_port(address, source_port(first));
	FAILS_WITH(rdma_bind_addr(new_id(), address), -1, conflict_on(address));
	OK(rdma_bind_addr(second, address));
	FAILS_WITH(rdma_listen(second, 1), -1, conflict_on(address));
	release(second);
	OK(rdma_listen(first, 1));
	FAILS_WITH(rdma_bind_addr(id_with(RDMA_OPTION_ID_REUSEADDR, 1), address), -1,
		   conflict_on(address));
}

CASE(ipv6_wildcard_and_ipv4, "afonly dual")
{
	struct sockaddr *address = reachable_address();
	struct link link = { .listener = id_with(RDMA_OPTION_ID_AFONLY, variant("afonly")) };
	uint16_t port;

	need_ib_transport();
	OK(rdma_bind_addr(link.listener, wildcard(AF_INET6)));
	OK(rdma_listen(link.listener, 1));
	port = source_port(link.listener);
	link.caller = with_qp(routed_id(with_port(address, port)));
	if (variant("afonly")) {
		OK(rdma_connect(link.caller, terms(0)));
		await_rejection(link.caller, REJECT_CONSUMER);
		bound_id(with_port(wildcard(AF_INET), port));
	} else {
		send_request(&link, terms(0));
		CHECK_ADDRESS(rdma_get_local_addr(link.callee), with_port(address, port));
		FAILS_WITH(rdma_bind_addr(new_id(), with_port(wildcard(AF_INET), port)), -1,
			   EADDRNOTAVAIL);
	}
}

CASE(bad_arguments)
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *id = new_id();

	FAILS_WITH(rdma_bind_addr(id, &(struct sockaddr){ .sa_family = AF_UNIX }), -1, EINVAL);
	FAILS_WITH(rdma_bind_addr(id, NULL), -1, EINVAL);
	OK(rdma_bind_addr(id, address));
	FAILS_WITH(rdma_bind_addr(id, address), -1, EINVAL);
}

CASE(foreign_address)
{
	need_lab();
	own_address();
	CHECK_EQ(rdma_bind_addr(new_id(), parse_address("198.51.100.2")), -1);
	CHECK(errno == EADDRNOTAVAIL || errno == ENODEV);
}
