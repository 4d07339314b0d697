/* Opening a stream, and what a socket says about itself. */
#include "fixture/rsocket.h"

#include <fcntl.h>
#include <netinet/tcp.h>

CASE(names, "ipv4 ipv6")
{
	struct stream stream = new_stream();
	struct sockaddr *address = start_listening(stream.listener);
	union address seen = {};
	socklen_t size = sizeof(seen);

	CHECK_ADDRESS(address, with_port(own_address(), port_of(address)));
	OK(rconnect(stream.near, address, size_of(address)));
	stream.far = own_rsocket(raccept(stream.listener, &seen.any, &size));
	CHECK_EQ(size, size_of(address));
	CHECK(port_of(&seen.any));
	CHECK_ADDRESS(&seen.any, local_name(stream.near));
	CHECK_ADDRESS(&seen.any, peer_name(stream.far));
	CHECK_ADDRESS(peer_name(stream.near), address);
	CHECK_ADDRESS(local_name(stream.far), address);

	memset(&seen, 0xee, sizeof(seen));
	size = 4;
	OK(rgetpeername(stream.near, &seen.any, &size));
	CHECK(size == size_of(address) && seen.v4.sin_addr.s_addr == 0xeeeeeeee);
	CHECK_EQ(ntohs(seen.v4.sin_port), port_of(address));
	check_stream(stream);
}

CASE(refused)
{
	struct stream stream = new_stream();
	struct sockaddr *address = bind_rsocket(stream.listener);

	FAILS_WITH(rconnect(stream.near, address, size_of(address)), -1, ECONNREFUSED);
}

CASE(nonblocking, "accepted refused")
{
	int listener = new_rsocket(SOCK_STREAM), near = new_rsocket(SOCK_STREAM);
	struct sockaddr *address;
	short ready;
	char byte;

	OK(rfcntl(listener, F_SETFL, O_NONBLOCK));
	OK(rfcntl(near, F_SETFL, O_NONBLOCK));
	address = (variant("accepted") ? start_listening : bind_rsocket)(listener);
	if (variant("accepted"))
		FAILS_WITH(raccept(listener, NULL, NULL), -1, EAGAIN);
	/* A quick answer may come before the call returns. */
	if (rconnect(near, address, size_of(address)) && errno != EINPROGRESS) {
		CHECK(variant("refused") && errno == ECONNREFUSED);
		return;
	}
	ready = poll_rsocket(near, POLLOUT, WAIT_MS);
	if (variant("refused")) {
		CHECK(ready & POLLERR);
		CHECK_EQ(get_option(near, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
		CHECK_EQ(get_option(near, SOL_SOCKET, SO_ERROR), 0);
		return;
	}
	CHECK_EQ(ready, POLLOUT);
	CHECK_EQ(get_option(near, SOL_SOCKET, SO_ERROR), 0);
	FAILS_WITH(rread(near, &byte, 1), -1, EAGAIN);
	EVENTUALLY(poll_rsocket(listener, POLLIN, 0) == POLLIN);
	send_text(own_rsocket(raccept(listener, NULL, NULL)), "hello");
	CHECK(!poll_rsocket(listener, POLLIN, 0));
	OK(rfcntl(near, F_SETFL, 0));
	expect_text(near, "hello");
}

/* As with TCP, callers connect and send before the listener has accepted any of them. */
CASE(backlog)
{
	int listener = new_rsocket(SOCK_STREAM), seen = 0;
	struct sockaddr *address = start_listening(listener);
	uint8_t index;

	need_ib_transport();
	for (index = 0; index < 4; index++) {
		int fd = new_rsocket(SOCK_STREAM);

		OK(rconnect(fd, address, size_of(address)));
		CHECK_EQ(rwrite(fd, &index, 1), 1);
	}
	for (int i = 0; i < 4; i++) {
		CHECK_EQ(rread(own_rsocket(raccept(listener, NULL, NULL)), &index, 1), 1);
		seen |= 1 << index;
	}
	CHECK_EQ(seen, 0xf);
}

CASE(bad_sockets)
{
	int plain = dup(STDIN_FILENO);

	reachable_address();
	FAILS_WITH(rsocket(AF_UNIX, SOCK_STREAM, 0), -1, ENOTSUP);
	FAILS_WITH(rsocket(AF_INET, SOCK_RAW, 0), -1, ENOTSUP);
	FAILS_WITH(rsocket(AF_INET, SOCK_STREAM, IPPROTO_UDP), -1, ENOTSUP);
	FAILS_WITH(rbind(plain, own_address(), size_of(own_address())), -1, EBADF);
	FAILS_WITH(rlisten(plain, 1), -1, EBADF);
	FAILS_WITH(raccept(plain, NULL, NULL), -1, EBADF);
	FAILS_WITH(rshutdown(plain, SHUT_WR), -1, EBADF);
	FAILS_WITH(rfcntl(plain, F_GETFL), -1, EBADF);
	new_rsocket(SOCK_STREAM);
	FAILS_WITH(rsend(plain, "x", 1, 0), -1, EBADF);
	CHECK(rclose(plain));
	OK(close(plain));
}

CASE(flags)
{
	int fd = new_rsocket(SOCK_STREAM);
	int flagged = new_rsocket(SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC);

	CHECK(!(rfcntl(fd, F_GETFL) & O_NONBLOCK));
	CHECK(rfcntl(flagged, F_GETFL) & O_NONBLOCK);
	CHECK_EQ(rfcntl(flagged, F_GETFD), FD_CLOEXEC);
	OK(rfcntl(fd, F_SETFL, O_NONBLOCK));
	CHECK(rfcntl(fd, F_GETFL) & O_NONBLOCK);
	OK(rfcntl(flagged, F_SETFD, 0));
	CHECK_EQ(rfcntl(flagged, F_GETFD), 0);
	FAILS_WITH(rfcntl(fd, F_GETLEASE), -1, ENOTSUP);
}

CASE(switches)
{
	static const struct { int level, name; } switches[] = {
		{ SOL_SOCKET, SO_REUSEADDR }, { SOL_SOCKET, SO_KEEPALIVE }, { SOL_SOCKET, SO_OOBINLINE },
		{ IPPROTO_TCP, TCP_NODELAY }, { IPPROTO_IPV6, IPV6_V6ONLY },
	};
	int fd, value = 0;

	reachable_address();
	fd = own_rsocket(rsocket(AF_INET6, SOCK_STREAM, IPPROTO_TCP));
	for (size_t i = 0; i < COUNT(switches); i++) {
		doing("option %d of level %d", switches[i].name, switches[i].level);
		CHECK_EQ(get_option(fd, switches[i].level, switches[i].name), 0);
		set_option(fd, switches[i].level, switches[i].name, 1);
		CHECK_EQ(get_option(fd, switches[i].level, switches[i].name), 1);
	}
	doing("other options");
	FAILS_WITH(rsetsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &value, sizeof(value)), -1, EINVAL);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 77);
	CHECK_EQ(get_option(fd, IPPROTO_TCP, TCP_KEEPIDLE), 77);
	FAILS_WITH(rsetsockopt(fd, SOL_RDMA, 99, &value, sizeof(value)), -1, ENOTSUP);
	FAILS_WITH(rgetsockopt(fd, 12345, 1, &value, &(socklen_t){ sizeof(value) }), -1, ENOTSUP);
}

CASE(sizes_are_inherited_and_then_fixed)
{
	struct stream stream = new_stream();
	struct ibv_path_data path;
	socklen_t size = sizeof(path);
	int value = 64;

	set_option(stream.listener, SOL_SOCKET, SO_RCVBUF, 8192);
	set_option(stream.listener, SOL_SOCKET, SO_SNDBUF, 4096);
	set_option(stream.listener, SOL_RDMA, RDMA_SQSIZE, 32);
	set_option(stream.listener, SOL_RDMA, RDMA_RQSIZE, 48);
	set_option(stream.listener, SOL_RDMA, RDMA_IOMAPSIZE, 5);
	connect_stream(&stream);
	CHECK_EQ(get_option(stream.far, SOL_SOCKET, SO_RCVBUF), 2 * 8192);
	CHECK_EQ(get_option(stream.far, SOL_SOCKET, SO_SNDBUF), 2 * 4096);
	CHECK_EQ(get_option(stream.far, SOL_RDMA, RDMA_SQSIZE), 32);
	CHECK_EQ(get_option(stream.far, SOL_RDMA, RDMA_RQSIZE), 48);
	CHECK_EQ(get_option(stream.far, SOL_RDMA, RDMA_IOMAPSIZE), 5);
	FAILS_WITH(rsetsockopt(stream.far, SOL_RDMA, RDMA_SQSIZE, &value, sizeof(value)), -1, EINVAL);
	check_stream(stream);
	if (is_iwarp())
		return;
	CHECK_EQ(get_option(stream.near, IPPROTO_TCP, TCP_MAXSEG), 128 << dut()->port.active_mtu);
	OK(rgetsockopt(stream.near, SOL_RDMA, RDMA_ROUTE, &path, &size));
	CHECK(size == sizeof(path) && path.path.pkey == 0xffff);
}
