/* Requests take effect and complete in order, whether or not either side makes a call. */
#include "fixture/vendor.h"
#include "fixture/work.h"

enum { CHAIN = 20 };

CASE(chain, ALL_LINKS)
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr[CHAIN];
	struct ibv_recv_wr *recv[CHAIN];

	/* Several turns of the rings. */
	for (int turn = 0; turn < 8; turn++) {
		refill(a, 0, 300 * CHAIN);
		for (int i = CHAIN; i--;) {
			wr[i] = request(a, IBV_WR_SEND, 300 * i, 0, 1 + 11 * i + turn);
			recv[i] = receive_for(wr[i], b, 300 * i);
			wr[i]->next = i + 1 < CHAIN ? wr[i + 1] : NULL;
			recv[i]->next = i + 1 < CHAIN ? recv[i + 1] : NULL;
		}
		post_receive(b, recv[0]);
		post(a, wr[0]);
		for (int i = 0; i < CHAIN; i++) {
			model(a, wr[i], recv[i]);
			expect_done(a, wr[i], IBV_WC_SUCCESS);
			expect_arrival(b, recv[i], wr[i]);
		}
		verify(b);
	}
}

/* A long list of receives stays whole while single sends of every small size fill it. */
CASE(stream, "rc rc-ex rc-2p rc-srq")
{
	enum { DEPTH = 128 };
	struct end *a = connected_pair((struct shape){ .depth = DEPTH }), *b = a->peer;
	struct ibv_send_wr *wr[DEPTH];
	struct ibv_recv_wr *recv[DEPTH];

	for (int turn = 0; turn < 6; turn++) {
		int count = DEPTH - 7 * turn;

		refill(a, 0, 64 * count);
		for (int i = count; i--;) {
			wr[i] = request(a, IBV_WR_SEND, 64 * i, 0, 1 + (i + turn) % 64);
			recv[i] = receive_for(wr[i], b, 64 * i);
			recv[i]->next = i + 1 < count ? recv[i + 1] : NULL;
		}
		post_receive(b, recv[0]);
		for (int i = 0; i < count; i++)
			post(a, wr[i]);
		for (int i = 0; i < count; i++) {
			model(a, wr[i], recv[i]);
			expect_done(a, wr[i], IBV_WC_SUCCESS);
			expect_arrival(b, recv[i], wr[i]);
		}
		verify(b);
	}
}

/* More requests than the queue holds: a completion frees the unsignalled slots before it. */
CASE(unsignalled, CONNECTED_LINKS)
{
	struct end *a = connected_pair((struct shape){ .depth = 8 });

	for (int i = 1; i <= 200; i++) {
		struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 100 * i, 100 * i, 99);

		wr->send_flags = i % 4 ? 0 : IBV_SEND_SIGNALED;
		post(a, wr);
		model(a, wr, NULL);
		if (wr->send_flags)
			expect_done(a, wr, IBV_WC_SUCCESS);
	}
	expect_quiet(a);
}

CASE(signal_all, "rc rc-ex ud")
{
	struct end *a = connected_pair((struct shape){ .signal_all = true });
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 10);

	wr->send_flags = 0;
	transfer(a, wr, receive_for(wr, a->peer, 0));
}

/* The target blocks in meet() until everything has completed, and only then polls. */
CASE(target_makes_no_call, "send sendimm write writeimm read add", "2p")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr[CHAIN];
	struct ibv_recv_wr *recv[CHAIN];

	for (int i = 0; i < CHAIN; i++) {
		uint32_t length = is_atomic(variant_opcode()) || i % 2 ? 8 : 150 * (i + 1);

		wr[i] = request(a, variant_opcode(), 3000 * i, 3000 * i, length);
		recv[i] = receive_for(wr[i], b, 3000 * i);
		post_receive(b, recv[i]);
	}
	for (int i = 0; i < CHAIN; i++) {
		post(a, wr[i]);
		model(a, wr[i], recv[i]);
	}
	for (int i = 0; i < CHAIN; i++)
		expect_done(a, wr[i], IBV_WC_SUCCESS);
	meet();
	for (int i = 0; i < CHAIN; i++)
		expect_arrival(b, recv[i], wr[i]);
}

/* The second request overlaps the send's receive, which the target has not polled. */
CASE(after_a_send, "read write add", "rc rc-2p")
{
	static const uint32_t lengths[] = { 16, 200, 9000 };
	struct end *a = connected_pair((struct shape){}), *b = a->peer;

	for (size_t i = 0; i < COUNT(lengths); i++) {
		struct ibv_send_wr *send = request(a, IBV_WR_SEND, 100 * i, 0, lengths[i]);
		struct ibv_send_wr *then = request(a, variant_opcode(), 30000 + 8 * i, 8, 8);
		struct ibv_recv_wr *recv = receive_for(send, b, 0);

		if (lands_at_the_poll(lengths[i]))
			continue;
		doing("a send of %u bytes", lengths[i]);
		post_receive(b, recv);
		post(a, send);
		post(a, then);
		model(a, send, recv);
		model(a, then, NULL);
		expect_done(a, send, IBV_WC_SUCCESS);
		expect_done(a, then, IBV_WC_SUCCESS);
		meet();
		expect_arrival(b, recv, send);
		verify(a);
		verify(b);
	}
}

/* Once a send has arrived, the write before it is in place: the usual way to publish data. */
CASE(write_before_a_send, "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *write = request(a, IBV_WR_RDMA_WRITE, 0, 0, 60000);
	struct ibv_recv_wr *recv = receive(b, 61000, 8);

	write->send_flags = 0;
	write->next = request(a, IBV_WR_SEND, 61000, 0, 8);
	model(a, write, NULL);
	model(a, write->next, recv);
	post_receive(b, recv);
	post(a, write);
	expect_arrival(b, recv, write->next);
	if (b->here)
		CHECK(!memcmp(b->buffer, b->shadow, b->size));
	expect_done(a, write->next, IBV_WC_SUCCESS);
}

/* The write sends on what the read brings. */
CASE(fence, RELIABLE_LINKS)
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *read = request(a, IBV_WR_RDMA_READ, 0, 0, 20000);

	read->next = request(a, IBV_WR_RDMA_WRITE, 0, 30000, 20000);
	read->next->send_flags |= IBV_SEND_FENCE;
	post(a, read);
	for (struct ibv_send_wr *wr = read; wr; wr = wr->next) {
		model(a, wr, NULL);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
}

/* The sender blocks in meet() from its post until the receiver has the message. */
CASE(late_receive, "send writeimm", "rc rc-2p rc-srq")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 700);
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);

	need_ib_transport();
	wr->next = request(a, IBV_WR_RDMA_WRITE, 5000, 5000, 100);
	post(a, wr);
	expect_quiet(a);
	if (b->here)	/* the write waits its turn */
		CHECK(!memcmp(b->buffer + 5000, b->shadow + 5000, 100));
	post_receive(b, recv);
	expect_arrival(b, recv, wr);
	meet();
	for (; wr; wr = wr->next, recv = NULL) {
		model(a, wr, recv);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
}

/* The responder is still in INIT at the first attempt, as when one side connects sooner. */
CASE(late_responder, "rc rc-2p")
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, 100);

	need_ib_transport();
	a->attr.timeout = 16;	/* 0.27 s for each of 8 attempts */
	move_to(b, IBV_QPS_INIT);
	bring_up_to(a, IBV_QPS_RTS);
	meet();
	post(a, wr);
	expect_quiet(a);
	verify(b);
	move_to(b, IBV_QPS_RTR);
	model(a, wr, NULL);
	expect_done(a, wr, IBV_WC_SUCCESS);
	verify(b);
}
