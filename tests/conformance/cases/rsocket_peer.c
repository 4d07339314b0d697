/*
 * A peer made by hand on the connection manager, which speaks the rsocket protocol to the case's own
 * listener, rightly or wrongly. Whatever it says, the listener and its other connections go on.
 */
#include "fixture/rsocket.h"
#include "fixture/work.h"

/* The private data of request and reply. Numbers are big-endian. */
struct greeting {
	uint8_t version, flags;
	uint16_t credits;
	uint8_t reserved[3], mappings;
	struct window {
		uint64_t address;
		uint32_t key, length;
	} slots, buffer;	/* where to announce further buffers, and the first of them */
};

/* A message is a write's immediate data: three bits of kind, and a number. */
enum { DATA = 0, CREDITS = 4, UNASSIGNED = 5, KIND_SHIFT = 29, LARGEST_NUMBER = (1 << KIND_SHIFT) - 1 };
enum { BUFFER_SIZE = 4096, SLOTS = 2 };

static struct stream bystander;
static struct rdma_cm_id *peer;
static struct ibv_mr *memory;
static struct greeting theirs;

static struct greeting prepare(void)
{
	uint64_t start;

	bystander = connected_stream();
	need_ib_transport();
	peer = with_qp(routed_id(local_name(bystander.listener)));
	memory = new_buffer(peer->pd, 2 * BUFFER_SIZE);
	for (int i = 0; i < 16 && !variant("deaf"); i++)
		OK(rdma_post_recvv(peer, NULL, NULL, 0));
	start = (uintptr_t)memory->addr;
	return (struct greeting){
		.version = 1, .credits = htobe16(16),
		.buffer = { htobe64(start), htobe32(memory->rkey), htobe32(BUFFER_SIZE) },
		.slots = { htobe64(start + BUFFER_SIZE), htobe32(memory->rkey), htobe32(SLOTS) },
	};
}

/* Returns the listener's end, or -1 if it refused. */
static int greet(const struct greeting *greeting, size_t size)
{
	struct rdma_conn_param param = {
		.private_data = greeting, .private_data_len = size, .retry_count = 7, .rnr_retry_count = 7,
	};
	struct rdma_cm_event *event;
	bool accepted;

	OK(rdma_connect(peer, &param));
	event = next_event(peer->channel);
	accepted = event->event == RDMA_CM_EVENT_ESTABLISHED;
	CHECK(accepted || event->event == RDMA_CM_EVENT_REJECTED);
	CHECK_EQ(event->status, accepted ? 0 : REJECT_CONSUMER);
	if (accepted)
		memcpy(&theirs, event->param.conn.private_data, sizeof(theirs));
	OK(rdma_ack_cm_event(event));
	return accepted ? own_rsocket(raccept(bystander.listener, NULL, NULL)) : -1;
}

/* Writes the text at the start of the listener's buffer, with this message. */
static enum ibv_wc_status say(enum ibv_wr_opcode opcode, const char *text, uint32_t kind,
			      uint32_t number)
{
	char *bytes = strcpy((char *)memory->addr + 2 * BUFFER_SIZE - 64, text);
	struct ibv_sge piece = { (uintptr_t)bytes, strlen(text), memory->lkey };
	struct ibv_send_wr wr = {
		.sg_list = &piece, .num_sge = !!*text, .opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED, .imm_data = htobe32(kind << KIND_SHIFT | number),
		.wr.rdma = { be64toh(theirs.buffer.address), be32toh(theirs.buffer.key) },
	}, *bad;

	OK(ibv_post_send(peer->qp, &wr, &bad));
	return await_completion(peer->send_cq).status;
}

static void check_the_others(void)
{
	check_stream(bystander);
	check_stream(stream_to(bystander.listener));
}

/* The evidence that the peer is wrong only where a case makes it so. */
CASE(well_formed)
{
	struct greeting greeting = prepare();
	int fd = greet(&greeting, sizeof(greeting));
	uint32_t message;

	CHECK(fd >= 0 && theirs.version == 1 && theirs.credits);
	CHECK_EQ(be32toh(theirs.slots.length), SLOTS);
	CHECK_EQ(say(IBV_WR_RDMA_WRITE_WITH_IMM, "hello", DATA, 5), IBV_WC_SUCCESS);
	expect_text(fd, "hello");
	send_text(fd, "welcome");
	do
		message = be32toh(await_completion(peer->recv_cq).imm_data);
	while (message >> KIND_SHIFT == CREDITS);
	CHECK_EQ(message, DATA << KIND_SHIFT | 7);
	CHECK_STR(memory->addr, "welcome");
}

/* It ends, and yields no more than `at_most` bytes before. */
static void expect_the_end(int fd, size_t at_most)
{
	size_t total = 0;
	ssize_t got;

	do {
		char bytes[BUFFER_SIZE];

		if (!poll_rsocket(fd, POLLIN, NOTICE_MS))
			FAIL("the connection goes on");
		got = rrecv(fd, bytes, sizeof(bytes), MSG_DONTWAIT);
		if (got > 0 && (total += got) > at_most)
			FAIL("bytes were read that nobody can have sent");
	} while (got > 0);
	CHECK(!got || errno != EAGAIN);
}

CASE(greeting_is_refused, "none version")
{
	struct greeting greeting = prepare();

	greeting.version = 2;
	CHECK_EQ(greet(&greeting, variant("none") ? 0 : sizeof(greeting)), -1);
	CHECK(!poll_rsocket(bystander.listener, POLLIN, 0));
	check_the_others();
}

CASE(greeting_names_no_memory, "key address")
{
	struct greeting greeting = prepare();
	int fd;

	if (variant("key"))
		greeting.buffer.key ^= htobe32(0x5500);
	else
		greeting.buffer.address = htobe64(UINT64_MAX - 1);
	if ((fd = greet(&greeting, sizeof(greeting))) >= 0) {
		rsend(fd, "nowhere", 7, MSG_NOSIGNAL);
		expect_the_end(fd, 0);
	}
	CHECK_STR(memory->addr, "");
	check_the_others();
}

/* Whether such a connection is refused, ends or stalls is the library's choice. */
CASE(greeting_is_extreme, "zeros ones")
{
	struct greeting greeting = prepare();
	int fd, extreme = variant("ones") ? -1 : 0;
	char bytes[BUFFER_SIZE] = "";

	greeting.flags = greeting.mappings = greeting.credits = extreme;
	greeting.slots.length = greeting.buffer.length = extreme;
	if ((fd = greet(&greeting, sizeof(greeting))) >= 0) {
		/* A buffer that has been read must be announced again, in one of the slots. */
		say(IBV_WR_RDMA_WRITE_WITH_IMM, "x", DATA, be32toh(theirs.buffer.length));
		while (rrecv(fd, bytes, sizeof(bytes), MSG_DONTWAIT) > 0)
			;
		for (int i = 0; i < 4; i++)
			rsend(fd, bytes, sizeof(bytes), MSG_DONTWAIT | MSG_NOSIGNAL);
		close_rsocket_within(fd, WAIT_MS);
	}
	check_the_others();
}

/* It grants credits and posts no receive, so what is sent to it is retried for ever. */
CASE(close_gives_up, "deaf")
{
	struct greeting greeting = prepare();
	int fd = greet(&greeting, sizeof(greeting));

	send_text(fd, "anybody?");
	check_the_others();
	close_rsocket_within(fd, CLOSE_MS);
	await(peer, RDMA_CM_EVENT_DISCONNECTED);
}

static void be_turned_away(void *listener)
{
	struct sockaddr *address = rdma_get_local_addr(listener);
	int fd = rsocket(address->sa_family, SOCK_STREAM, 0);

	CHECK_EQ(rconnect(fd, address, size_of(address)), -1);
	OK(rclose(fd));
}

/* Here the peer listens, and answers with zeros. */
CASE(reply_is_malformed)
{
	struct rdma_cm_id *listener;
	struct task *caller;

	bystander = connected_stream();
	need_ib_transport();
	caller = start_task(be_turned_away, listener = listening_id(own_address()));
	OK(rdma_accept(with_qp(await(listener, RDMA_CM_EVENT_CONNECT_REQUEST)->id), NULL));
	finish_task(caller);
	check_the_others();
}

CASE(message_is_malformed, "huge overrun kind bare")
{
	struct greeting greeting = prepare();
	int fd = greet(&greeting, sizeof(greeting));
	size_t window = be32toh(theirs.buffer.length), allowed = 0;

	if (variant("huge")) {
		say(IBV_WR_RDMA_WRITE_WITH_IMM, "x", DATA, LARGEST_NUMBER);
	} else if (variant("overrun")) {
		/* Each fits a buffer, and together they pass all that the socket has. */
		for (int i = 0; i < 2 * SLOTS; i++)
			say(IBV_WR_RDMA_WRITE_WITH_IMM, "x", DATA, window);
		allowed = SLOTS * window;
	} else if (variant("kind")) {
		say(IBV_WR_RDMA_WRITE_WITH_IMM, "x", UNASSIGNED, 1);
	} else {
		say(IBV_WR_SEND, "", 0, 0);
	}
	expect_the_end(fd, allowed);
	check_the_others();
}
