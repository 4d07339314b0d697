/* Datagram rsockets. The first datagrams to a peer go by UDP, and later ones from QP to QP. */
#include "fixture/rsocket.h"

static int new_datagram_socket(void)
{
	reachable_address();
	need_ib_transport();
	NEED(dut()->attr.max_ah, "no address handles");
	return new_rsocket(SOCK_DGRAM);
}

static void exchange(int from, int to, size_t size)
{
	struct sockaddr *destination = local_name(to);
	union address source;
	socklen_t source_size = sizeof(source);
	char bytes[1024];

	make_bytes(bytes, size, size, 0);
	CHECK_EQ(rsendto(from, bytes, size, 0, destination, size_of(destination)), size);
	CHECK_EQ(poll_rsocket(to, POLLIN, WAIT_MS), POLLIN);
	memset(bytes, 0, size);
	CHECK_EQ(rrecvfrom(to, bytes, sizeof(bytes), 0, &source.any, &source_size), size);
	check_bytes(bytes, size, size, 0);
	CHECK_EQ(source_size, size_of(destination));
	CHECK_ADDRESS(&source.any, with_port(own_address(), port_of(local_name(from))));
}

CASE(each_keeps_its_length_and_source, "ipv4 ipv6")
{
	int server = new_datagram_socket(), clients[] = { new_datagram_socket(), new_datagram_socket() };

	bind_rsocket(server);
	bind_rsocket(clients[0]);
	bind_rsocket(clients[1]);
	for (size_t size = 1; size <= 1000; size += 37) {
		exchange(clients[size % 2], server, size);
		exchange(server, clients[size % 2], size - 1);
	}
}

CASE(unbound_sender_gets_a_port)
{
	int server = new_datagram_socket(), client = new_datagram_socket();

	bind_rsocket(server);
	for (int i = 0; i < 3; i++)
		exchange(client, server, 10);
}

CASE(connected)
{
	int server = new_datagram_socket(), client = new_datagram_socket();
	struct sockaddr *address = bind_rsocket(server);
	char got[16] = "";

	OK(rconnect(client, address, size_of(address)));
	CHECK_ADDRESS(peer_name(client), address);
	FAILS_WITH(rrecv(server, got, 1, MSG_DONTWAIT), -1, EAGAIN);
	for (int i = 0; i < 3; i++) {
		send_text(client, "a long one");
		CHECK_EQ(rrecv(server, got, sizeof(got), MSG_PEEK), 10);
		expect_text(server, "a long");
		FAILS_WITH(rrecv(server, got, 1, MSG_DONTWAIT), -1, EAGAIN);
	}
}

/* From an ordinary UDP socket: every length, bare and behind the protocol's tag and version. */
CASE(noise_is_dropped)
{
	int server = new_datagram_socket(), client = new_datagram_socket();
	struct sockaddr *address = bind_rsocket(server);
	int plain = socket(address->sa_family, SOCK_DGRAM, 0);
	char noise[40];

	for (size_t size = 0; size < 2 * sizeof(noise); size++) {
		make_bytes(noise, sizeof(noise), size, 0);
		if (size % 2)
			memcpy(noise, "\x55\x55\x55\x55\x04\x00\xff", 7);	/* a header of 255 bytes */
		CHECK_EQ(sendto(plain, noise, size / 2, 0, address, size_of(address)), size / 2);
	}
	CHECK(!poll_rsocket(server, POLLIN, 3 * QUIET_MS));
	exchange(client, server, 10);
}
