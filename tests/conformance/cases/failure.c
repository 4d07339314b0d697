/* Retries that run out, and what the error state does to other work. */
#include "fixture/work.h"

static struct end *impatient_pair(void)
{
	struct end *a = new_pair((struct shape){});

	need_ib_transport();
	a->attr.timeout = 10;	/* 4 ms */
	a->attr.retry_cnt = 2;
	return a;
}

CASE(rnr_retries_run_out, "none two", "rc rc-2p rc-srq")
{
	struct end *a = new_pair((struct shape){});

	need_ib_transport();
	a->attr.rnr_retry = variant("two") ? 2 : 0;
	connect_pair(a);
	expect_failure(a, request(a, IBV_WR_SEND, 0, 0, 100), IBV_WC_RNR_RETRY_EXC_ERR);
	expect_state(a->peer, IBV_QPS_RTS);
}

CASE(responder_is_gone, "destroyed reset error", "rc rc-2p")
{
	struct end *a = impatient_pair(), *b = a->peer;

	connect_pair(a);
	if (!variant("destroyed"))
		move_to(b, variant("reset") ? IBV_QPS_RESET : IBV_QPS_ERR);
	else if (b->here)
		release(b->qp);
	expect_failure(a, request(a, IBV_WR_RDMA_WRITE, 0, 0, 100), IBV_WC_RETRY_EXC_ERR);
}

CASE(sequence_numbers_differ, "send write")
{
	struct end *a = impatient_pair();
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 100);

	a->attr.sq_psn = (a->attr.sq_psn + 1000) & 0xffffff;
	connect_pair(a);
	post_receive(a->peer, receive_for(wr, a->peer, 0));
	expect_failure(a, wr, IBV_WC_RETRY_EXC_ERR);
}

/* Work before the bad request stands. Work after it is flushed, signalled or not. */
CASE(later_requests_are_flushed, RELIABLE_LINKS)
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr[4];

	need_ib_transport();
	for (int i = COUNT(wr); i--;) {
		wr[i] = request(a, IBV_WR_RDMA_WRITE, 100 * i, 100 * i, 100);
		wr[i]->next = i < 3 ? wr[i + 1] : NULL;
	}
	wr[1]->wr.rdma.rkey = ibv_inc_rkey(wr[1]->wr.rdma.rkey);
	wr[1]->send_flags = wr[2]->send_flags = 0;
	post(a, wr[0]);
	model(a, wr[0], NULL);
	expect_done(a, wr[0], IBV_WC_SUCCESS);
	expect_done(a, wr[1], IBV_WC_REM_ACCESS_ERR);
	expect_done(a, wr[2], IBV_WC_WR_FLUSH_ERR);
	expect_done(a, wr[3], IBV_WC_WR_FLUSH_ERR);
	expect_quiet(a);
}

CASE(receives_of_both_ends_are_flushed, "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_recv_wr *at_a = receive(a, 0, 100), *at_b = receive(b, 0, 100);

	need_ib_transport();
	post_receive(a, at_a);
	post_receive(b, at_b);
	expect_failure(a, request(a, IBV_WR_RDMA_READ, 0, b->size, 1), IBV_WC_REM_ACCESS_ERR);
	expect_receive_error(a, at_a, IBV_WC_WR_FLUSH_ERR);
	expect_receive_error(b, at_b, IBV_WC_WR_FLUSH_ERR);
}

CASE(moving_to_error_flushes_receives, "rc rc-ex uc ud")
{
	struct end *end = new_end((struct shape){});
	struct ibv_recv_wr *first = receive(end, 0, 100);

	first->next = receive(end, 100, 100);
	move_to(end, IBV_QPS_INIT);
	post_receive(end, first);
	move_to(end, IBV_QPS_ERR);
	expect_receive_error(end, first, IBV_WC_WR_FLUSH_ERR);
	expect_receive_error(end, first->next, IBV_WC_WR_FLUSH_ERR);
	expect_quiet(end);
}

CASE(moving_to_error_flushes_a_waiting_send, "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 100);

	need_ib_transport();
	post(a, wr);
	expect_quiet(a);
	move_to(a, IBV_QPS_ERR);
	expect_done(a, wr, IBV_WC_WR_FLUSH_ERR);
	expect_quiet(a);
	post_receive(a->peer, receive(a->peer, 0, 100));
	expect_quiet(a->peer);
}

/* How applications drain a QP: post a marker and wait for it. */
CASE(posting_in_error_is_flushed, "request receive")
{
	struct end *end = new_end((struct shape){ .channel = true });
	struct ibv_send_wr *wr = request(end, IBV_WR_RDMA_WRITE, 0, 1000, 100);
	struct ibv_recv_wr *recv = receive(end, 0, 100);

	need_ib_transport();
	bring_up_to(end, IBV_QPS_RTS);
	move_to(end, IBV_QPS_ERR);
	sleep_ms(QUIET_MS);
	if (variant("request")) {
		post(end, wr);
		expect_done(end, wr, IBV_WC_WR_FLUSH_ERR);
	} else {
		OK(ibv_req_notify_cq(end->recv_cq, false));
		post_receive(end, recv);
		CHECK(readable_within(end->channel->fd, PROMPT_MS));
		expect_receive_error(end, recv, IBV_WC_WR_FLUSH_ERR);
	}
	verify(end);
}

/* The receive posted before the reset must not take the message that follows it. */
CASE(reset_makes_a_qp_new, RELIABLE_LINKS " uc")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;

	need_ib_transport();
	for (int round = 0; round < 3; round++) {
		move(a, IBV_WR_SEND, 100 * round, 100 * round, 100);
		post_receive(b, receive(b, 9000, 100));
		move_to(a, IBV_QPS_ERR);
		move_to(a, IBV_QPS_RESET);
		move_to(b, IBV_QPS_RESET);
		meet();
		bring_up_to(a, IBV_QPS_RTS);
		bring_up_to(b, IBV_QPS_RTS);
		meet();
	}
	move(a, IBV_WR_SEND, 1000, 1000, 100);
}

/* The application may reuse the buffer as soon as the QP is in error, polled or not. */
CASE(error_state_leaves_no_write_pending, "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 64);
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);

	need_ib_transport();
	post_receive(b, recv);
	post(a, wr);
	model(a, wr, recv);
	expect_done(a, wr, IBV_WC_SUCCESS);
	meet();
	move_to(b, IBV_QPS_ERR);
	verify(b);
	refill(b, 0, 64);
	if (b->here) {
		release(b->qp);
		release(b->mr);
	}
}

CASE(receiver_alone_is_reset, "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){ .depth = 16 }), *b = a->peer;
	struct ibv_send_wr *wr[5];
	struct ibv_recv_wr *recv[5];

	need_ib_transport();
	for (int round = 0; round < 2; round++) {
		refill(a, 0, a->size);
		for (int i = 0; i < 5; i++) {
			uint32_t length = i == 4 * round ? 64 : 4096;

			wr[i] = request(a, IBV_WR_SEND, 4096 * i, 0, length);
			post_receive(b, recv[i] = receive_for(wr[i], b, 4096 * i));
			post(a, wr[i]);
			model(a, wr[i], recv[i]);
			b->attr.rq_psn += (length - 1) / (128 << a->attr.path_mtu) + 1;
		}
		for (int i = 0; i < 5; i++)
			expect_done(a, wr[i], IBV_WC_SUCCESS);
		meet();
		for (int i = 0; i < 5; i++)
			expect_arrival(b, recv[i], wr[i]);
		verify(b);
		b->attr.rq_psn &= 0xffffff;
		move_to(b, IBV_QPS_RESET);
		bring_up_to(b, IBV_QPS_RTS);
	}
}

CASE(arrival_completes_before_a_later_flush)
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, b->send_cq = b->recv_cq);
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 64);
	struct ibv_send_wr *late = request(b, IBV_WR_SEND, 0, 0, 8);
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);

	need_ib_transport();
	b->qp = OWN(ibv_create_qp(b->pd, &init));
	a->attr.dest_qp_num = b->card.qp_num = b->qp->qp_num;
	connect_pair(a);
	post_receive(b, recv);
	post(a, wr);
	model(a, wr, recv);
	expect_done(a, wr, IBV_WC_SUCCESS);
	move_to(b, IBV_QPS_ERR);
	post(b, late);
	expect_arrival(b, recv, wr);
	expect_done(b, late, IBV_WC_WR_FLUSH_ERR);
}
