/* Receives complete when their messages arrive, and not when the receiver looks. */
#include "fixture/debugger.h"
#include "fixture/star.h"
#include "fixture/vendor.h"

/* Programs send data on one QP and then "done" on another, and read both from one CQ. */
CASE(order_across_qps, "rc rc-2p rc-excq-2p rc-srq-2p xrc-2p")
{
	enum { QPS = 3, MESSAGES = 24 };
	struct end *senders[QPS] = { connected_pair((struct shape){}) }, *from[MESSAGES];
	struct ibv_send_wr *wr[MESSAGES];
	struct ibv_recv_wr *recv[MESSAGES];

	need_ib_transport();
	for (int i = 1; i < QPS; i++)
		senders[i] = another_pair(senders[0]);
	for (int i = 0; i < MESSAGES; i++) {
		from[i] = senders[(i + i / 5) * 2 % QPS];
		wr[i] = request(from[i], i % 4 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE_WITH_IMM, i, 2000 * i,
				i % 2 ? 8 : 2000);
		post_receive(from[i]->peer, recv[i] = receive_for(wr[i], from[i]->peer, 2000 * i));
	}
	for (int i = 0; i < MESSAGES; i++) {
		post(from[i], wr[i]);
		model(from[i], wr[i], recv[i]);
		expect_done(from[i], wr[i], IBV_WC_SUCCESS);
	}
	meet();
	for (int i = 0; i < MESSAGES; i++)
		expect_arrival(from[i]->peer, recv[i], wr[i]);
}

/* The same where each message comes from another process. */
CASE(order_across_senders, "rc rc-srq xrc")
{
	enum { CLIENTS = 3, MESSAGES = 12 };
	struct star *star = connected_star(CLIENTS, (struct shape){});
	struct ibv_send_wr *wr[MESSAGES];
	struct ibv_recv_wr *recv[MESSAGES];

	for (int i = 0; i < MESSAGES; i++) {
		struct end *client = star->clients[2 * i % CLIENTS];

		if (!star->mine)
			attend_to(2 * i % CLIENTS);
		else if (!client->here)
			continue;
		wr[i] = request(client, IBV_WR_SEND, 0, 0, 10 + i);
		post_receive(client->peer, recv[i] = receive_for(wr[i], client->peer, 0));
		post(client, wr[i]);
		expect_done(client, wr[i], IBV_WC_SUCCESS);
		meet();
	}
	for (int i = 0; !star->mine && i < MESSAGES; i++)
		expect_arrival(star->clients[2 * i % CLIENTS]->peer, recv[i], wr[i]);
}

/* A CQ that serves both queues of a QP has their completions in the order of events too. */
CASE(order_of_requests_and_receives, "rc rc-2p")
{
	enum { MESSAGES = 8 };
	struct end *first = connected_pair((struct shape){}), *a, *b;
	struct ibv_send_wr *in[MESSAGES], *out[MESSAGES];
	struct ibv_recv_wr *recv[MESSAGES];

	need_ib_transport();
	first->peer->send_cq = first->peer->recv_cq;
	a = another_pair(first);
	b = a->peer;
	for (int i = 0; i < MESSAGES; i++) {
		struct ibv_recv_wr *answered;

		in[i] = request(a, IBV_WR_SEND, 0, 0, 0);
		post_receive(b, recv[i] = receive_for(in[i], b, 0));
		post(a, in[i]);
		expect_done(a, in[i], IBV_WC_SUCCESS);
		out[i] = request(b, IBV_WR_SEND, 0, 0, 0);
		post_receive(a, answered = receive_for(out[i], a, 0));
		post(b, out[i]);
		expect_arrival(a, answered, out[i]);
		/* Nothing but the CQ says when the acknowledgement has come. */
		if (is_kernel_device())
			sleep_ms(QUIET_MS);
		meet();
	}
	for (int i = 0; i < MESSAGES; i++) {
		expect_arrival(b, recv[i], in[i]);
		expect_done(b, out[i], IBV_WC_SUCCESS);
	}
}

/* A watchdog on async_fd is how a program learns that its poller has stalled. */
CASE(overrun_needs_no_poll, "rc rc-2p rc-srq-2p uc-2p ud-2p")
{
	struct end *first = connected_pair((struct shape){}), *a, *b;
	struct ibv_async_event event;
	int room;

	need_ib_transport();
	NEED(!is_efa(), "EFA has no async events");
	room = (first->peer->recv_cq = new_cq(4, NULL))->cqe;
	a = another_pair(first);
	b = a->peer;
	/* A CQ may have one entry more than it says. */
	for (int i = 0; i <= room + is_mlx5(); i++) {
		struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 0);

		if (b->here && i <= room)
			CHECK(!readable_within(context()->async_fd, 0));
		post_receive(b, receive_for(wr, b, 0));
		post(a, wr);
		/* The message that finds no room may go unacknowledged. */
		if (i < room || a->type != IBV_QPT_RC)
			expect_done(a, wr, IBV_WC_SUCCESS);
		meet();
	}
	if (b->here) {
		CHECK(readable_within(context()->async_fd, WAIT_MS));
		event = expect_event(IBV_EVENT_CQ_ERR);
		CHECK(event.element.cq == b->recv_cq);
		ibv_ack_async_event(&event);
	}
	accept_contents(b);
}

/* RPC servers post a ring of buffers, and take the next completion to mean the next buffer. */
CASE(datagrams_fill_receives_in_order, "ud ud-hot")
{
	enum { DEPTH = 32, LENGTH = 1024, ROOM = GRH_SIZE + LENGTH };
	struct star *star = connected_star(3, (struct shape){ .depth = DEPTH });
	struct end *server = star->server;
	struct ibv_recv_wr *recv[DEPTH], *bad;

	if (star->mine) {
		memset(star->mine->buffer, star->rank, LENGTH);
		keep_posting(star, request(star->mine, IBV_WR_SEND, 0, 0, LENGTH));
	} else {
		for (int i = DEPTH; i--;) {
			recv[i] = receive(server, i * ROOM, ROOM);
			recv[i]->next = i + 1 < DEPTH ? recv[i + 1] : NULL;
		}
		RACING {
			OK(try_post_receive(server, recv[0], &bad));
			for (int i = 0; i < DEPTH; i++) {
				struct ibv_wc wc = await_completion(server->recv_cq);
				uint8_t *payload = server->buffer + i * ROOM + GRH_SIZE;

				CHECK_EQ(wc.status, IBV_WC_SUCCESS);
				CHECK_EQ(wc.wr_id, recv[i]->wr_id);
				/* It is one sender's, and that one is named. */
				CHECK(*payload < star->count && is_filled(payload, LENGTH, *payload));
				CHECK_EQ(wc.src_qp, star->clients[*payload]->card.qp_num);
			}
		}
		star->tally->over = true;
	}
	meet_all();
}

static void restart(struct end *end, struct ibv_recv_wr *recv)
{
	struct ibv_recv_wr *bad;
	struct ibv_wc wc;

	move_to(end, IBV_QPS_RESET);
	while (poll_one(end->recv_cq, &wc))
		continue;
	move_to(end, IBV_QPS_INIT);
	OK(try_post_receive(end, recv, &bad));
	move_to(end, IBV_QPS_RTR);
}

/*
 * A service recovers from an error by a reset, while its peers go on sending, and counts on getting
 * all its buffers back. The sender is stopped in the middle of a datagram to the QP's former life.
 */
CASE(no_receive_is_lost_across_a_reset, "ud")
{
	struct star *star = connected_star(1, (struct shape){});
	struct end *server = star->server;
	struct ibv_recv_wr *recv = receive(server, 0, 100);
	_Atomic uint64_t *sent = &star->tally->succeeded[0];

	recv->next = receive(server, 100, 100);
	if (star->mine) {
		keep_posting(star, request(star->mine, IBV_WR_SEND, 0, 0, 8));
	} else {
		RACING {
			hold_child();
			for (uint64_t next = *sent + 1; step_towards(sent, next);)
				continue;
			restart(server, recv);
			step_at_random(sent);
			stop_held_child();
			restart(server, recv);
			continue_child();
			for (struct ibv_recv_wr *next = recv; next; next = next->next) {
				struct ibv_wc wc = await_completion(server->recv_cq);

				CHECK_EQ(wc.status, IBV_WC_SUCCESS);
				CHECK_EQ(wc.wr_id, next->wr_id);
			}
		}
		star->tally->over = true;
	}
	meet();
}
