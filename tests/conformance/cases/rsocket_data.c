/* The bytes of a stream, through each call that moves them. */
#include "fixture/rsocket.h"

enum { LONGEST = 150000, PIECES = 3 };

struct flow {
	int from, to;
	uint32_t key;
	size_t total;
};

/* Short lengths are as likely as long ones. */
static size_t random_length(unsigned int *state, size_t left)
{
	size_t scale = (size_t)1 << rand_r(state) % 19, length = 1 + rand_r(state) % scale % LONGEST;

	return length < left ? length : left;
}

static void cut(struct iovec pieces[PIECES], char *bytes, size_t size, unsigned int *state)
{
	size_t first = 1 + rand_r(state) % size, second = rand_r(state) % (size - first + 1);

	pieces[0] = (struct iovec){ bytes, first };
	pieces[1] = (struct iovec){ bytes + first, second };
	pieces[2] = (struct iovec){ bytes + first + second, size - first - second };
}

static ssize_t send_somehow(int fd, char *bytes, size_t size, unsigned int *state)
{
	struct iovec pieces[PIECES];

	cut(pieces, bytes, size, state);
	switch (rand_r(state) % 5) {
	case 0: return rsend(fd, bytes, size, 0);
	case 1: return rwrite(fd, bytes, size);
	case 2: return rsendto(fd, bytes, size, 0, NULL, 0);
	case 3: return rwritev(fd, pieces, PIECES);
	default: return rsendmsg(fd, &(struct msghdr){ .msg_iov = pieces, .msg_iovlen = PIECES }, 0);
	}
}

static ssize_t receive_somehow(int fd, char *bytes, size_t size, unsigned int *state)
{
	struct iovec pieces[PIECES];

	cut(pieces, bytes, size, state);
	switch (rand_r(state) % 5) {
	case 0: return rrecv(fd, bytes, size, MSG_WAITALL);
	case 1: return rread(fd, bytes, size);
	case 2: return rrecvfrom(fd, bytes, size, 0, NULL, NULL);
	case 3: return rreadv(fd, pieces, PIECES);
	default: return rrecvmsg(fd, &(struct msghdr){ .msg_iov = pieces, .msg_iovlen = PIECES }, 0);
	}
}

static void produce(void *argument)
{
	struct flow *flow = argument;
	unsigned int state = options.seed * 1000 + flow->key;
	char *bytes = scratch(LONGEST);

	for (size_t done = 0, size; done < flow->total; done += size) {
		make_bytes(bytes, size = random_length(&state, flow->total - done), flow->key, done);
		CHECK_EQ(send_somehow(flow->from, bytes, size, &state), size);
	}
}

static void consume(void *argument)
{
	struct flow *flow = argument;
	unsigned int state = options.seed * 1000 + flow->key + 500;
	char *bytes = scratch(LONGEST + 1);

	for (size_t done = 0; done < flow->total;) {
		size_t size = random_length(&state, flow->total - done);
		ssize_t got;

		bytes[size] = 'x';
		got = receive_somehow(flow->to, bytes, size, &state);
		CHECK(got > 0 && (size_t)got <= size && bytes[size] == 'x');
		check_bytes(bytes, got, flow->key, done);
		done += got;
	}
}

/* Each socket of two connections has a thread that writes and one that reads. */
CASE(both_ways_at_once, "default tiny")
{
	struct stream streams[2] = { new_stream(), new_stream() };
	struct task *tasks[8];
	struct flow flows[4];

	for (size_t i = 0; i < COUNT(streams); i++) {
		for (int end = 0; end < 2 && variant("tiny"); end++) {
			int fd = end ? streams[i].near : streams[i].listener;

			set_option(fd, SOL_SOCKET, SO_SNDBUF, 2048);
			set_option(fd, SOL_SOCKET, SO_RCVBUF, 1500);
			set_option(fd, SOL_RDMA, RDMA_SQSIZE, 16);
			set_option(fd, SOL_RDMA, RDMA_RQSIZE, 16);
			set_option(fd, SOL_RDMA, RDMA_INLINE, 0);
		}
		connect_stream(&streams[i]);
	}
	for (uint32_t i = 0; i < COUNT(flows); i++) {
		int ends[] = { streams[i / 2].near, streams[i / 2].far };

		flows[i] = (struct flow){ ends[i % 2], ends[!(i % 2)], i,
					  variant("tiny") ? 150000 : 1000000 };
		tasks[2 * i] = start_task(produce, &flows[i]);
		tasks[2 * i + 1] = start_task(consume, &flows[i]);
	}
	for (size_t i = 0; i < COUNT(tasks); i++)
		finish_task_within(tasks[i], 2 * WAIT_MS);
	for (size_t i = 0; i < COUNT(flows); i++)
		CHECK(!poll_rsocket(flows[i].to, POLLIN, 0));
}

static void send_bytes_singly(void *argument)
{
	struct flow *flow = argument;
	char byte;

	for (size_t i = 0; i < flow->total; i++) {
		make_bytes(&byte, 1, 0, i);
		CHECK_EQ(rsend(flow->from, &byte, 1, 0), 1);
	}
}

/* More messages than there are receives, and on shm0 than a 16-bit sequence number counts. */
CASE(credits_come_back)
{
	struct stream stream = connected_stream();
	struct flow flow = { stream.near, stream.far, 0, is_kernel_device() ? 1500 : 70000 };
	struct task *sender = start_task(send_bytes_singly, &flow);

	drain(stream.far, flow.total);
	finish_task(sender);
}

CASE(peek)
{
	struct stream stream = connected_stream();
	char got[16] = "";

	send_text(stream.near, "one");
	send_text(stream.near, "two");
	EVENTUALLY((poll_rsocket(stream.far, POLLIN, 0), rrecv(stream.far, got, 15, MSG_PEEK) == 6));
	CHECK_STR(got, "onetwo");
	expect_text(stream.far, "on");
	CHECK_EQ(rrecv(stream.far, got, 3, MSG_PEEK), 3);
	CHECK(!memcmp(got, "etw", 3));
	expect_text(stream.far, "etwo");
	FAILS_WITH(rrecv(stream.far, got, 1, MSG_PEEK | MSG_DONTWAIT), -1, EAGAIN);
}

static void wait_for_all(void *fd)
{
	expect_text(*(int *)fd, "first second");
}

CASE(waitall)
{
	struct stream stream = connected_stream();
	struct task *reader;
	char got[16];

	send_text(stream.near, "first ");
	reader = start_blocked(wait_for_all, &stream.far);
	send_text(stream.near, "second, end");
	finish_task(reader);
	OK(rshutdown(stream.near, SHUT_WR));
	CHECK_EQ(rrecv(stream.far, got, sizeof(got), MSG_WAITALL), 5);
}

CASE(full_buffers_refuse_and_recover)
{
	struct stream stream = connected_stream();
	size_t accepted = fill(stream.near);
	char byte;

	CHECK(accepted >= 4096);
	FAILS_WITH(rsend(stream.near, "x", 1, MSG_DONTWAIT), -1, EAGAIN);
	FAILS_WITH(rrecv(stream.near, &byte, 1, MSG_DONTWAIT), -1, EAGAIN);
	drain(stream.far, accepted);
	FAILS_WITH(rrecv(stream.far, &byte, 1, MSG_DONTWAIT), -1, EAGAIN);
	CHECK_EQ(poll_rsocket(stream.near, POLLOUT, WAIT_MS), POLLOUT);
	check_stream(stream);
}

CASE(scatter_fills_every_piece, "readv recvmsg")
{
	struct stream stream = connected_stream();
	char first[3] = "", second[8] = "";
	struct iovec pieces[] = { { first, 2 }, { NULL, 0 }, { second, 7 } };
	struct msghdr message = { .msg_iov = pieces, .msg_iovlen = COUNT(pieces) };
	ssize_t got;

	send_text(stream.near, "scatter");
	got = variant("readv") ? rreadv(stream.far, pieces, COUNT(pieces)) :
				 rrecvmsg(stream.far, &message, 0);
	CHECK_EQ(got, 7);
	CHECK_STR(first, "sc");
	CHECK_STR(second, "atter");
}

CASE(recvmsg_takes_flags)
{
	struct stream stream = connected_stream();
	char byte;
	struct msghdr message = { .msg_iov = &(struct iovec){ &byte, 1 }, .msg_iovlen = 1 };

	send_text(stream.near, "ab");
	CHECK_EQ(rrecvmsg(stream.far, &message, MSG_PEEK), 1);
	CHECK_EQ(rrecvmsg(stream.far, &message, 0), 1);
	CHECK_EQ(byte, 'a');
}

CASE(addresses_and_control_data)
{
	struct stream stream = connected_stream();
	struct sockaddr *peer = peer_name(stream.near);
	char control[32] = "", byte;
	struct msghdr message = {
		.msg_iov = &(struct iovec){ "x", 1 }, .msg_iovlen = 1,
		.msg_control = control, .msg_controllen = sizeof(control),
	};
	union address source;
	socklen_t size = sizeof(source);

	FAILS_WITH(rsendmsg(stream.near, &message, 0), -1, ENOTSUP);
	FAILS_WITH(rsendto(stream.near, "x", 1, 0, peer, size_of(peer)), -1, EISCONN);
	CHECK_EQ(rsend(stream.near, "", 0, 0), 0);
	send_text(stream.near, "y");
	CHECK_EQ(rrecvfrom(stream.far, &byte, 1, 0, &source.any, &size), 1);
	CHECK(byte == 'y' && size == size_of(peer));
	CHECK_ADDRESS(&source.any, local_name(stream.near));
}
