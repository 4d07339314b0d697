/* What a post refuses at once. A refused request takes no effect and never completes. */
#include "fixture/vendor.h"
#include "fixture/work.h"

enum { DEPTH = 8, BEYOND_ANY_ROUNDING = 256 };

/* The sends stay queued, because the peer has no receive yet. */
CASE(full_send_queue, "rc rc-ex")
{
	struct end *a = connected_pair((struct shape){ .depth = DEPTH });
	struct ibv_send_wr *wr[BEYOND_ANY_ROUNDING], *bad;
	uint32_t accepted = 0;
	int error;

	need_ib_transport();
	do {
		CHECK(accepted < COUNT(wr));
		wr[accepted] = request(a, IBV_WR_SEND, 100 * accepted, 0, 100);
	} while (!(error = try_post(a, wr[accepted], &bad)) && ++accepted);
	CHECK(error == ENOMEM || (variant("ex") && error == ENOSPC));
	CHECK(bad == wr[accepted]);
	CHECK(accepted >= a->card.cap.max_send_wr);
	for (uint32_t i = 0; i < accepted; i++)
		receive_late(a, wr[i], 100 * i);
	move(a, IBV_WR_SEND, 50000, 50000, 100);
	expect_quiet(a);
}

/* A chain stops at the first request that does not fit, and those before it run. */
CASE(chain_longer_than_the_send_queue)
{
	struct end *a = connected_pair((struct shape){ .depth = DEPTH });
	struct ibv_send_wr *first = NULL, *wr, *bad = NULL;
	uint32_t accepted = 0;

	for (int i = BEYOND_ANY_ROUNDING; i--; first = wr) {
		wr = request(a, IBV_WR_RDMA_WRITE, 100 * i, 100 * i, 100);
		wr->next = first;
	}
	CHECK_EQ(try_post(a, first, &bad), ENOMEM);
	for (wr = first; wr != bad; wr = wr->next, accepted++) {
		model(a, wr, NULL);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
	CHECK(accepted >= a->card.cap.max_send_wr);
	expect_quiet(a);
}

CASE(full_receive_queue, "rc rc-srq ud")
{
	struct end *a = connected_pair((struct shape){ .depth = DEPTH }), *b = a->peer;
	struct ibv_recv_wr *first = NULL, *recv, *bad = NULL;
	uint32_t accepted = 0;

	for (int i = BEYOND_ANY_ROUNDING; i--; first = recv) {
		recv = receive(b, 200 * i, 200);
		recv->next = first;
	}
	CHECK_EQ(try_post_receive(b, first, &bad), ENOMEM);
	for (recv = first; recv != bad; recv = recv->next, accepted++)
		transfer_posted(a, request(a, IBV_WR_SEND, 100 * accepted, 0, 100), recv);
	CHECK(accepted >= (b->srq ? DEPTH : b->card.cap.max_recv_wr));
	move(a, IBV_WR_SEND, 60000, 60000, 100);
}

static struct ibv_sge *overlong_list(struct end *end, int *count)
{
	struct ibv_sge *list;

	*count = dut()->attr.max_sge + 64;
	list = scratch(*count * sizeof(*list));
	for (int i = 0; i < *count; i++)
		list[i] = (struct ibv_sge){ (uintptr_t)end->buffer + 5000 + i, 1, end->card.lkey };
	return list;
}

/* ibv_post_send keeps the requests before the bad one; ibv_wr_complete keeps none. */
CASE(too_many_pieces_to_send, "rc rc-ex")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *good = request(a, IBV_WR_RDMA_WRITE, 0, 0, 100), *bad;
	struct ibv_send_wr *wr = good->next = request(a, IBV_WR_RDMA_WRITE, 0, 1000, 0);
	int error;

	wr->sg_list = overlong_list(a, &wr->num_sge);
	wr->next = request(a, IBV_WR_RDMA_WRITE, 0, 2000, 100);
	error = try_post(a, good, &bad);
	CHECK(error == EINVAL || error == ENOMEM || error == ENOSPC);
	if (!variant("ex")) {
		CHECK(bad == wr);
		model(a, good, NULL);
		expect_done(a, good, IBV_WC_SUCCESS);
	}
	move(a, IBV_WR_SEND, 3000, 3000, 100);
}

CASE(too_many_pieces_to_receive, "rc rc-srq")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_recv_wr *recv = receive(a->peer, 0, 0), *bad;

	recv->sg_list = overlong_list(a->peer, &recv->num_sge);
	CHECK_EQ(try_post_receive(a->peer, recv, &bad), EINVAL);
	CHECK(bad == recv);
	move(a, IBV_WR_SEND, 0, 0, 100);
}

CASE(receive_in_reset, "rc ud")
{
	struct end *end = new_end((struct shape){});
	struct ibv_recv_wr *recv = receive(end, 0, 100), *bad;

	need_ib_transport();
	CHECK_EQ(try_post_receive(end, recv, &bad), EINVAL);
}

/* The specification wants the post refused. */
CASE(send_before_rts, "reset init rtr")
{
	struct end *end = new_end((struct shape){});
	struct ibv_send_wr *bad;

	need_ib_transport();
	bring_up_to(end, variant("rtr") ? IBV_QPS_RTR : variant("init") ? IBV_QPS_INIT : IBV_QPS_RESET);
	CHECK(is_refusal(try_post(end, request(end, IBV_WR_RDMA_WRITE, 0, 1000, 100), &bad)));
	expect_quiet(end);
	verify(end);
}

CASE(receive_in_init_is_kept)
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 100);
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);

	need_ib_transport();
	move_to(b, IBV_QPS_INIT);
	post_receive(b, recv);
	move_to(b, IBV_QPS_RTR);
	bring_up_to(a, IBV_QPS_RTS);
	transfer_posted(a, wr, recv);
}

CASE(abort_discards_the_batch, "ex")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;

	ibv_wr_start(a->qp_ex);
	a->qp_ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(a->qp_ex, b->card.rkey, (uintptr_t)b->buffer);
	ibv_wr_set_sge(a->qp_ex, a->card.lkey, (uintptr_t)a->buffer, 100);
	ibv_wr_abort(a->qp_ex);
	move(a, IBV_WR_RDMA_WRITE, 1000, 1000, 100);
	expect_quiet(a);
}

CASE(extended_qp_takes_classic_posts, "ex")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_qp_ex *extended = a->qp_ex;

	for (int i = 0; i < 6; i++) {
		a->qp_ex = i % 2 ? extended : NULL;
		move(a, IBV_WR_SEND, 100 * i, 100 * i, 100);
	}
}

CASE(refused_send_never_runs)
{
	struct end *a = new_pair((struct shape){});
	struct ibv_send_wr *bad;

	CHECK(try_post(a, request(a, IBV_WR_RDMA_WRITE, 0, 0, 100), &bad));
	connect_pair(a);
	move(a, IBV_WR_SEND, 1000, 1000, 100);
	expect_quiet(a);
}
