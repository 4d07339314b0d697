/* The ends of a stream, polite and otherwise. */
#include "fixture/process.h"
#include "fixture/rsocket.h"

static void expect_end(void *fd)
{
	char byte;

	CHECK_EQ(rread(*(int *)fd, &byte, 1), 0);
}

static void expect_refusal(int fd)
{
	CHECK_EQ(rsend(fd, "x", 1, MSG_NOSIGNAL), -1);
	CHECK(errno == EPIPE || errno == ECONNRESET);
}

CASE(half_close)
{
	struct stream stream = connected_stream();
	struct task *reader;

	send_text(stream.near, "question");
	expect_text(stream.far, "question");
	reader = start_blocked(expect_end, &stream.far);
	OK(rshutdown(stream.near, SHUT_WR));
	finish_task(reader);
	CHECK_EQ(poll_rsocket(stream.far, POLLIN | POLLOUT, 0), POLLIN | POLLOUT);
	send_text(stream.far, "answer");
	expect_text(stream.near, "answer");
	OK(rshutdown(stream.far, SHUT_WR));
	expect_end(&stream.near);
	CHECK(poll_rsocket(stream.near, POLLIN, 0) & POLLHUP);
}

CASE(no_sending_after, "shutdown end")
{
	struct stream stream = connected_stream();

	if (variant("shutdown")) {
		OK(rshutdown(stream.near, SHUT_WR));
	} else {
		close_rsocket(stream.far);
		expect_end(&stream.near);
	}
	expect_refusal(stream.near);
}

CASE(reading_is_shut_down)
{
	struct stream stream = connected_stream();

	OK(rshutdown(stream.near, SHUT_RD));
	expect_end(&stream.near);
	send_text(stream.near, "still");
	expect_text(stream.far, "still");
}

CASE(data_outlives_the_close)
{
	struct stream stream = connected_stream();
	size_t sent = fill(stream.near);

	close_rsocket(stream.near);
	drain(stream.far, sent);
	expect_end(&stream.far);
	expect_end(&stream.far);
}

static void expect_end_or_reset(void *fd)
{
	char byte;
	ssize_t got = rread(*(int *)fd, &byte, 1);

	CHECK(got == 0 || (got == -1 && errno == ECONNRESET));
}

static void poll_until_the_end(void *fd)
{
	CHECK(poll_rsocket(*(int *)fd, POLLIN, -1) & (POLLIN | POLLHUP));
	expect_end_or_reset(fd);
}

static void send_into_the_void(void *fd)
{
	expect_refusal(*(int *)fd);
}

CASE(peer_leaves_without_closing, "exits killed", "poll read write")
{
	bool parent;
	int fd = stream_between_processes(&parent);
	struct task *waiter;

	if (!parent) {
		send_text(fd, "last words");
		meet();
		if (variant("exits"))
			exit(EXIT_SUCCESS);
		pause();
	}
	expect_text(fd, "last words");
	if (variant("write"))
		fill(fd);
	waiter = start_blocked(variant("poll") ? poll_until_the_end :
			       variant("read") ? expect_end_or_reset : send_into_the_void, &fd);
	meet();
	if (variant("killed"))
		kill_child();
	finish_task_within(waiter, NOTICE_MS);
}

CASE(peer_is_stopped, "idle full")
{
	bool parent;
	int fd = stream_between_processes(&parent);
	size_t sent = 0;

	if (parent) {
		stop_child();
		sent = variant("full") ? fill(fd) : 0;
		close_rsocket_within(fd, CLOSE_MS);
		continue_child();
	}
	share(parent, &sent, sizeof(sent));
	if (!parent) {
		drain(fd, sent);
		expect_end_or_reset(&fd);
	}
}

CASE(shutdown_wakes_its_own_reader)
{
	struct stream stream = connected_stream();
	struct task *reader = start_blocked(expect_end, &stream.near);

	OK(rshutdown(stream.near, SHUT_RDWR));
	finish_task_within(reader, NOTICE_MS);
	expect_end(&stream.far);
}

CASE(listener_takes_unaccepted_connections_along)
{
	struct stream stream = new_stream();
	struct sockaddr *address = start_listening(stream.listener);

	OK(rconnect(stream.near, address, size_of(address)));
	EVENTUALLY(poll_rsocket(stream.listener, POLLIN, 0));
	close_rsocket_within(stream.listener, NOTICE_MS);
	if (!poll_rsocket(stream.near, POLLIN, NOTICE_MS))
		FAIL("the connection goes on");
	expect_end_or_reset(&stream.near);
}

static void fail_to_accept(void *listener)
{
	FAILS_WITH(raccept(*(int *)listener, NULL, NULL), -1, EINVAL);
}

/* Servers stop their accepting thread this way, since closing the socket under it would be a race. */
CASE(shutdown_stops_a_listener, "read both")
{
	struct stream stream = connected_stream();
	struct task *acceptor = start_blocked(fail_to_accept, &stream.listener);
	struct sockaddr *address = local_name(stream.listener);

	OK(rshutdown(stream.listener, variant("read") ? SHUT_RD : SHUT_RDWR));
	finish_task_within(acceptor, NOTICE_MS);
	fail_to_accept(&stream.listener);
	CHECK_EQ(poll_rsocket(stream.listener, POLLIN, 0), POLLHUP);
	FAILS_WITH(rconnect(new_rsocket(SOCK_STREAM), address, size_of(address)), -1, ECONNREFUSED);
	check_stream(stream);

	OK(rlisten(stream.listener, 1));
	OK(rshutdown(stream.listener, SHUT_WR));
	check_stream(stream_to(stream.listener));
}

static void use_and_close(int listener)
{
	struct stream stream = stream_to(listener);

	check_stream(stream);
	close_rsocket(stream.near);
	close_rsocket(stream.far);
}

CASE(leaves_no_descriptor)
{
	int listener = new_rsocket(SOCK_STREAM);
	size_t before;

	start_listening(listener);
	use_and_close(listener);
	sleep_ms(QUIET_MS);
	before = count_files("/proc/self/fd/*");
	for (int i = 0; i < 8; i++)
		use_and_close(listener);
	EVENTUALLY(count_files("/proc/self/fd/*") <= before);
}
