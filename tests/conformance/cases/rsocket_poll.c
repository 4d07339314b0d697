/* Waiting for rsockets beside ordinary descriptors. */
#include "fixture/newer.h"
#include "fixture/rsocket.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#define WAYS "poll select epoll"

static struct {
	int (*create)(int);
	int (*control)(int, int, int, struct epoll_event *);
	int (*wait)(int, struct epoll_event *, int, int);
} epoll;

static void need_repoll(void)
{
	LOOK_UP(int, repoll_create, "RDMACM_1.5", int);
	LOOK_UP(int, repoll_ctl, "RDMACM_1.5", int, int, int, struct epoll_event *);
	LOOK_UP(int, repoll_wait, "RDMACM_1.5", int, struct epoll_event *, int, int);

	epoll.create = repoll_create;
	epoll.control = repoll_ctl;
	epoll.wait = repoll_wait;
}

static int control(int set, int operation, int fd, uint32_t events, uint64_t data)
{
	return epoll.control(set, operation, fd, &(struct epoll_event){ events, { .u64 = data } });
}

/* Two descriptors, and after a wait a bit for each that is readable. */
struct watch {
	int fds[2], timeout, ready;
};

static int wait_by_poll(struct watch *watch)
{
	struct pollfd fds[] = {
		{ watch->fds[0], POLLIN, -1 }, { watch->fds[1], POLLIN, -1 }, { -1, POLLIN, -1 },
	};
	int count = rpoll(fds, COUNT(fds), watch->timeout);

	CHECK(!fds[2].revents);
	watch->ready = (fds[0].revents == POLLIN) | (fds[1].revents == POLLIN) << 1;
	return count;
}

static int wait_by_select(struct watch *watch)
{
	struct timeval limit = { watch->timeout / 1000, watch->timeout % 1000 * 1000 };
	fd_set readable;
	int count;

	FD_ZERO(&readable);
	FD_SET(watch->fds[0], &readable);
	FD_SET(watch->fds[1], &readable);
	count = rselect(FD_SETSIZE, &readable, NULL, NULL, watch->timeout < 0 ? NULL : &limit);
	watch->ready = FD_ISSET(watch->fds[0], &readable) | FD_ISSET(watch->fds[1], &readable) << 1;
	return count;
}

static int wait_by_epoll(struct watch *watch)
{
	struct epoll_event events[4];
	int set = epoll.create(0), count;

	for (int i = 0; i < 2; i++)
		OK(control(set, EPOLL_CTL_ADD, watch->fds[i], EPOLLIN, 1 << i));
	count = epoll.wait(set, events, COUNT(events), watch->timeout);
	watch->ready = 0;
	for (int i = 0; i < count; i++)
		watch->ready |= events[i].events == EPOLLIN ? events[i].data.u64 : 0;
	for (int i = 0; i < 2; i++)
		OK(control(set, EPOLL_CTL_DEL, watch->fds[i], 0, 0));
	OK(rclose(set));
	return count;
}

static void await_readable(void *argument)
{
	struct watch *watch = argument;
	int count = (variant("poll") ? wait_by_poll :
		     variant("select") ? wait_by_select : wait_by_epoll)(watch);

	CHECK_EQ(count, __builtin_popcount(watch->ready));
}

static int readable_after(int first, int second, int timeout)
{
	struct watch watch = { { first, second }, timeout, 0 };

	await_readable(&watch);
	return watch.ready;
}

static struct stream stream_to_watch(void)
{
	if (variant("epoll"))
		need_repoll();
	return connected_stream();
}

CASE(mixed_descriptors, WAYS)
{
	struct stream stream = stream_to_watch();
	int plain = eventfd(0, 0);
	struct watch watch = { { stream.far, plain }, -1, 0 };
	int64_t start = now_ms();
	struct task *waiter;

	CHECK_EQ(readable_after(stream.far, plain, 0), 0);
	CHECK_EQ(readable_after(stream.far, plain, 100), 0);
	CHECK(now_ms() - start >= 95);

	waiter = start_blocked(await_readable, &watch);
	send_text(stream.near, "x");
	finish_task(waiter);
	CHECK_EQ(watch.ready, 1);
	CHECK_EQ(readable_after(stream.far, plain, 0), 1);
	expect_text(stream.far, "x");

	waiter = start_blocked(await_readable, &watch);
	OK(eventfd_write(plain, 1));
	finish_task(waiter);
	CHECK_EQ(watch.ready, 2);
	send_text(stream.near, "y");
	EVENTUALLY(readable_after(stream.far, plain, WAIT_MS) == 3);
}

CASE(long_timeout_is_kept)
{
	struct stream stream = connected_stream();
	int64_t start = now_ms();

	CHECK(!poll_rsocket(stream.far, POLLIN, 1400));
	if (now_ms() - start < 1395)
		FAIL("rpoll returned early");
}

CASE(listener_wakes_its_waiter, WAYS)
{
	struct stream stream = stream_to_watch();
	struct watch watch = { { stream.far, stream.listener }, -1, 0 };
	struct sockaddr *address = local_name(stream.listener);
	struct task *waiter = start_blocked(await_readable, &watch);

	OK(rconnect(new_rsocket(SOCK_STREAM), address, size_of(address)));
	finish_task(waiter);
	CHECK_EQ(watch.ready, 2);
	own_rsocket(raccept(stream.listener, NULL, NULL));
}

CASE(every_waiter_wakes, WAYS)
{
	struct stream stream = stream_to_watch();
	struct watch watches[4];
	struct task *waiters[COUNT(watches)];

	for (int round = 0; round < 3; round++) {
		for (size_t i = 0; i < COUNT(watches); i++) {
			watches[i] = (struct watch){ { stream.far, stream.near }, -1, 0 };
			waiters[i] = start_task(await_readable, &watches[i]);
		}
		sleep_ms(round * QUIET_MS);
		send_text(stream.near, "x");
		for (size_t i = 0; i < COUNT(watches); i++) {
			finish_task(waiters[i]);
			CHECK_EQ(watches[i].ready, 1);
		}
		expect_text(stream.far, "x");
	}
}

enum { RALLY = 100 };

static void return_every_ball(void *fd)
{
	for (int i = 0; i < RALLY; i++) {
		CHECK_EQ(poll_rsocket(*(int *)fd, POLLIN, WAIT_MS), POLLIN);
		expect_text(*(int *)fd, "o");
		send_text(*(int *)fd, "o");
	}
}

/* A wake-up that another thread's rpoll swallowed would stall a rally. */
CASE(threads_poll_their_own_sockets)
{
	struct stream first = connected_stream(), second = stream_to(first.listener);
	int fds[] = { first.near, first.far, second.near, second.far };
	struct task *players[COUNT(fds)];

	send_text(first.near, "o");
	send_text(second.near, "o");
	for (size_t i = 0; i < COUNT(fds); i++)
		players[i] = start_task(return_every_ball, &fds[i]);
	for (size_t i = 0; i < COUNT(fds); i++)
		finish_task(players[i]);
	expect_text(first.far, "o");
	expect_text(second.far, "o");
}

CASE(select_for_writing)
{
	struct stream stream = connected_stream();
	fd_set writable, exceptional;

	fill(stream.near);
	FD_ZERO(&writable);
	FD_SET(stream.near, &writable);
	FD_SET(stream.far, &writable);
	exceptional = writable;
	CHECK_EQ(rselect(FD_SETSIZE, NULL, &writable, &exceptional, NULL), 1);
	CHECK(FD_ISSET(stream.far, &writable) && !FD_ISSET(stream.near, &writable));
	CHECK(!FD_ISSET(stream.far, &exceptional) && !FD_ISSET(stream.near, &exceptional));
}

static void be_interrupted(void *argument)
{
	struct stream *stream = argument;
	struct watch watch = { { stream->far, stream->near }, -1, 0 };
	char byte;

	FAILS_WITH(variant("poll") ? wait_by_poll(&watch) :
		   variant("select") ? wait_by_select(&watch) :
		   variant("accept") ? raccept(stream->listener, NULL, NULL) :
				       rread(stream->far, &byte, 1), -1, EINTR);
}

CASE(signal_interrupts, "poll select accept read")
{
	struct stream stream = connected_stream();

	interrupt_task(start_blocked(be_interrupted, &stream));
	check_stream(stream);
}

CASE(cancel_ends_the_waiter_alone, "poll accept read")
{
	struct stream stream = connected_stream();

	cancel_task(start_blocked(be_interrupted, &stream));
	close_rsocket_within(stream.far, NOTICE_MS);
	check_stream(stream_to(stream.listener));
}

CASE(epoll_set_changes, "epoll")
{
	struct stream stream = stream_to_watch();
	int set = own_rsocket(epoll.create(EPOLL_CLOEXEC));
	struct epoll_event events[2];

	OK(control(set, EPOLL_CTL_ADD, stream.near, EPOLLIN, 1));
	OK(control(set, EPOLL_CTL_ADD, stream.far, EPOLLOUT, 0xfeedfacecafe));
	CHECK_EQ(epoll.wait(set, events, 2, WAIT_MS), 1);
	CHECK(events[0].events == EPOLLOUT && events[0].data.u64 == 0xfeedfacecafe);
	OK(control(set, EPOLL_CTL_MOD, stream.near, EPOLLIN | EPOLLOUT, 3));
	CHECK_EQ(epoll.wait(set, events, 2, 0), 2);
	CHECK_EQ(epoll.wait(set, events, 1, 0), 1);
	OK(control(set, EPOLL_CTL_DEL, stream.far, 0, 0));
	CHECK_EQ(epoll.wait(set, events, 2, 0), 1);
	CHECK(events[0].events == EPOLLOUT && events[0].data.u64 == 3);

	OK(control(set, EPOLL_CTL_MOD, stream.near, EPOLLIN, 4));
	close_rsocket(stream.far);
	CHECK_EQ(epoll.wait(set, events, 2, WAIT_MS), 1);
	CHECK(events[0].events & EPOLLIN && events[0].data.u64 == 4);
	OK(control(set, EPOLL_CTL_DEL, stream.near, 0, 0));
}

/* What the set reports within `ms`. After that it must have nothing more to say. */
static uint32_t one_report(int set, int ms)
{
	struct epoll_event event = {}, again;

	CHECK(epoll.wait(set, &event, 1, ms) >= 0);
	if (epoll.wait(set, &again, 1, QUIET_MS))
		FAIL("it is reported again");
	return event.events;
}

CASE(epoll_reports_each_edge_once, "epoll")
{
	struct stream stream = stream_to_watch();
	int set = own_rsocket(epoll.create(0));
	const uint32_t both = EPOLLIN | EPOLLOUT;
	struct epoll_event event;
	size_t sent;

	OK(control(set, EPOLL_CTL_ADD, stream.near, both | EPOLLET, 0));
	CHECK_EQ(one_report(set, WAIT_MS), EPOLLOUT);
	doing("with new data, whether or not the old has been read");
	for (int i = 0; i < 2; i++) {
		send_text(stream.far, "x");
		CHECK_EQ(one_report(set, WAIT_MS), both);
	}
	OK(control(set, EPOLL_CTL_MOD, stream.near, both | EPOLLET, 0));
	CHECK_EQ(one_report(set, 0), both);
	expect_text(stream.near, "xx");
	CHECK_EQ(one_report(set, 0), 0);

	doing("with room that ran out and came back between two waits");
	sent = fill(stream.near);
	drain(stream.far, sent);
	CHECK_EQ(one_report(set, WAIT_MS), EPOLLOUT);

	doing("with the end of the data behind some that is unread");
	OK(control(set, EPOLL_CTL_MOD, stream.near, EPOLLIN | EPOLLET, 0));
	send_text(stream.far, "x");
	CHECK_EQ(one_report(set, WAIT_MS), EPOLLIN);
	OK(rshutdown(stream.far, SHUT_WR));
	CHECK_EQ(one_report(set, WAIT_MS), EPOLLIN);

	doing("with connections to accept");
	OK(control(set, EPOLL_CTL_ADD, stream.listener, EPOLLIN | EPOLLET, 1));
	for (int i = 0; i < 2; i++) {
		struct sockaddr *address = local_name(stream.listener);

		OK(rconnect(new_rsocket(SOCK_STREAM), address, size_of(address)));
		CHECK_EQ(one_report(set, WAIT_MS), EPOLLIN);
	}

	doing("with EPOLLONESHOT");
	OK(control(set, EPOLL_CTL_ADD, stream.far, both | EPOLLET | EPOLLONESHOT, 2));
	CHECK_EQ(one_report(set, WAIT_MS), EPOLLOUT);
	send_text(stream.near, "x");
	CHECK_EQ(epoll.wait(set, &event, 1, QUIET_MS), 0);
	OK(control(set, EPOLL_CTL_MOD, stream.far, EPOLLIN | EPOLLONESHOT, 2));
	CHECK_EQ(one_report(set, WAIT_MS), EPOLLIN);
}

CASE(epoll_forgets_a_closed_socket, "epoll")
{
	struct stream stream = stream_to_watch();
	int set = own_rsocket(epoll.create(0));
	struct epoll_event event;

	OK(control(set, EPOLL_CTL_ADD, stream.near, EPOLLOUT, 0));
	close_rsocket(stream.near);
	if (epoll.wait(set, &event, 1, 0))
		FAIL("the closed socket is reported");
	OK(control(set, EPOLL_CTL_ADD, new_rsocket(SOCK_STREAM), EPOLLIN, 0));
}

CASE(epoll_fails_as_the_kernels_does, "epoll")
{
	struct stream stream = stream_to_watch();
	int set = own_rsocket(epoll.create(0));
	struct epoll_event event;

	OK(control(set, EPOLL_CTL_ADD, stream.near, EPOLLIN, 0));
	FAILS_WITH(control(set, EPOLL_CTL_ADD, stream.near, EPOLLIN, 0), -1, EEXIST);
	FAILS_WITH(control(set, EPOLL_CTL_MOD, stream.far, EPOLLIN, 0), -1, ENOENT);
	FAILS_WITH(control(set, EPOLL_CTL_DEL, stream.far, 0, 0), -1, ENOENT);
	FAILS_WITH(control(set, EPOLL_CTL_ADD, -1, EPOLLIN, 0), -1, EBADF);
	FAILS_WITH(control(set, EPOLL_CTL_ADD, set, EPOLLIN, 0), -1, EINVAL);
	FAILS_WITH(control(set, 99, stream.near, EPOLLIN, 0), -1, EINVAL);
	FAILS_WITH(epoll.wait(stream.near, &event, 1, 0), -1, EINVAL);
	FAILS_WITH(epoll.wait(set, &event, 0, 0), -1, EINVAL);
}

static void wait_in_vain(void *set)
{
	struct epoll_event event;

	if (epoll.wait(*(int *)set, &event, 1, PROMPT_MS))
		FAIL("the closed socket is reported");
}

/* A program frees what an event's word points to when it closes the descriptor. */
CASE(epoll_forgets_what_is_closed_during_a_wait, "epoll")
{
	struct stream stream = stream_to_watch();
	int set = own_rsocket(epoll.create(0)), counter = eventfd(1, 0);
	struct task *waiter;

	OK(control(set, EPOLL_CTL_ADD, counter, EPOLLIN, 1));
	OK(close(counter));
	OK(control(set, EPOLL_CTL_ADD, stream.near, EPOLLIN, 2));
	waiter = start_blocked(wait_in_vain, &set);
	close_rsocket(stream.near);
	finish_task(waiter);
}
