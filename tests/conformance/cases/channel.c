/* Completion channels: one event for each arming, on a real descriptor. */
#include "fixture/vendor.h"
#include "fixture/work.h"

static struct end *pair(void)
{
	return connected_pair((struct shape){ .channel = true });
}

static void arm(struct end *end, bool solicited_only)
{
	NEED(!solicited_only || !is_efa(), "EFA has no solicited events");
	if (end->here)
		OK(ibv_req_notify_cq(end->recv_cq, solicited_only));
	meet();
}

/* Blocks until the event comes. */
static void take_event(struct end *end)
{
	struct ibv_cq *cq;
	void *cq_context;

	if (!end->here)
		return;
	OK(ibv_get_cq_event(end->channel, &cq, &cq_context));
	CHECK(cq == end->recv_cq && cq_context && cq_context == cq->cq_context);
	ibv_ack_cq_events(cq, 1);
}

static void expect_no_cq_event(struct end *end)
{
	if (end->here)
		CHECK(!readable_within(end->channel->fd, QUIET_MS));
	meet();
}

/* The receiver is asleep in ibv_get_cq_event, and the completion is there when it wakes. */
CASE(wakes_the_receiver, "send writeimm", "rc rc-2p rc-ex")
{
	struct end *a = pair(), *b = a->peer;

	for (int i = 0; i < 5; i++) {
		struct ibv_send_wr *wr = request(a, variant_opcode(), 100 * i, 100 * i, 100);
		struct ibv_recv_wr *recv = receive_for(wr, b, 100 * i);
		struct ibv_wc wc;

		post_receive(b, recv);
		arm(b, false);
		if (a->here)
			sleep_ms(5);
		post(a, wr);
		model(a, wr, recv);
		take_event(b);
		if (b->here)
			CHECK(poll_one(b->recv_cq, &wc) && !wc.status && wc.wr_id == recv->wr_id);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
}

CASE(one_event_for_each_arming, "rc rc-2p ud")
{
	struct end *a = pair(), *b = a->peer;

	move(a, IBV_WR_SEND, 0, 0, 100);
	expect_no_cq_event(b);
	arm(b, false);
	arm(b, false);
	expect_no_cq_event(b);
	move(a, IBV_WR_SEND, 200, 200, 100);
	move(a, IBV_WR_SEND, 400, 400, 100);
	if (b->here)
		CHECK(readable_within(b->channel->fd, WAIT_MS));
	take_event(b);
	expect_no_cq_event(b);
}

CASE(solicited_only, "rc rc-2p rc-ex ud")
{
	struct end *a = pair(), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 200, 0, 100);

	arm(b, true);
	move(a, IBV_WR_SEND, 0, 0, 100);
	expect_no_cq_event(b);
	wr->send_flags |= IBV_SEND_SOLICITED;
	transfer(a, wr, receive_for(wr, b, 200));
	if (b->here)
		CHECK(readable_within(b->channel->fd, PROMPT_MS));
	take_event(b);
}

CASE(an_error_is_solicited)
{
	struct end *end = new_end((struct shape){ .channel = true });

	need_ib_transport();
	move_to(end, IBV_QPS_INIT);
	post_receive(end, receive(end, 0, 100));
	arm(end, true);
	move_to(end, IBV_QPS_ERR);
	CHECK(readable_within(end->channel->fd, PROMPT_MS));
	take_event(end);
}

CASE(nonblocking)
{
	struct end *a = pair(), *b = a->peer;
	struct ibv_cq *cq;
	void *cq_context;

	set_nonblocking(b->channel->fd);
	arm(b, false);
	FAILS_WITH(ibv_get_cq_event(b->channel, &cq, &cq_context), -1, EAGAIN);
	move(a, IBV_WR_SEND, 0, 0, 100);
	CHECK(readable_within(b->channel->fd, WAIT_MS));
	take_event(b);
	FAILS_WITH(ibv_get_cq_event(b->channel, &cq, &cq_context), -1, EAGAIN);
}

CASE(unread_event_goes_with_its_cq)
{
	struct end *end = new_end((struct shape){ .channel = true });
	struct ibv_cq *cq;
	void *cq_context;

	move_to(end, IBV_QPS_INIT);
	post_receive(end, receive(end, 0, 100));
	arm(end, false);
	move_to(end, IBV_QPS_ERR);
	CHECK(readable_within(end->channel->fd, WAIT_MS));
	release(end->qp);
	release(end->recv_cq);
	set_nonblocking(end->channel->fd);
	FAILS_WITH(ibv_get_cq_event(end->channel, &cq, &cq_context), -1, EAGAIN);
}

/* Two CQs on one channel, and this time the completions are those of requests. */
CASE(shared_by_two_cqs)
{
	struct ibv_comp_channel *channel = OWN(ibv_create_comp_channel(context()));
	struct ibv_cq *cqs[] = { new_cq(4, channel), new_cq(4, channel) }, *cq;
	struct end *end = new_end((struct shape){});
	void *cq_context;

	need_ib_transport();
	for (int i = COUNT(cqs); i--;) {
		struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, cqs[i]);

		end->qp = OWN(ibv_create_qp(end->pd, &init));
		end->attr.dest_qp_num = end->qp->qp_num;
		bring_up_to(end, IBV_QPS_RTS);
		OK(ibv_req_notify_cq(cqs[i], false));
		post(end, request(end, IBV_WR_RDMA_WRITE, 0, 1000, 8));
		OK(ibv_get_cq_event(channel, &cq, &cq_context));
		CHECK(cq == cqs[i] && cq_context == cq->cq_context);
		ibv_ack_cq_events(cq, 1);
		CHECK_EQ(await_completion(cq).status, IBV_WC_SUCCESS);
	}
}
