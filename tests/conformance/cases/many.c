/* One CQ serves many QPs. */
#include "fixture/random.h"
#include "fixture/work.h"

enum { QPS = 64, ROUNDS = 60, BURST = 6 };

static struct ibv_wc sleep_for_a_completion(struct end *end)
{
	struct ibv_cq *cq;
	void *cq_context;
	struct ibv_wc wc;

	for (;;) {
		OK(ibv_req_notify_cq(end->recv_cq, false));
		if (poll_one(end->recv_cq, &wc))
			return wc;
		CHECK(readable_within(end->channel->fd, WAIT_MS));
		OK(ibv_get_cq_event(end->channel, &cq, &cq_context));
		ibv_ack_cq_events(cq, 1);
	}
}

/* Another QP on the end's CQs and memory. */
static void clone_end(struct end *clone, struct end *end)
{
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, end->recv_cq);

	*clone = *end;
	init.send_cq = end->send_cq;
	if (end->here)
		clone->card.qp_num = (clone->qp = OWN(ibv_create_qp(end->pd, &init)))->qp_num;
	share(end->here, &clone->card.qp_num, sizeof(clone->card.qp_num));
}

CASE(qps_on_one_cq, "polled asleep", "2p")
{
	struct end *a = connected_pair((struct shape){ .channel = true }), *b = a->peer;
	static struct end from[QPS], to[QPS];

	need_ib_transport();
	for (int i = 0; i < QPS; i++) {
		clone_end(&from[i], a);
		clone_end(&to[i], b);
		from[i].attr.dest_qp_num = to[i].card.qp_num;
		to[i].attr.dest_qp_num = from[i].card.qp_num;
		bring_up_to(&from[i], IBV_QPS_RTS);
		bring_up_to(&to[i], IBV_QPS_RTS);
	}
	for (int round = 0; round < ROUNDS; round++) {
		uint32_t first = random_below(QPS), stride = 2 * random_below(QPS / 2) + 1;
		struct ibv_send_wr *wr[BURST];
		uint64_t awaited = 0;

		refill(a, 0, 1000 * BURST);
		for (int i = 0; i < BURST; i++) {
			uint32_t qp = (first + i * stride) % QPS;
			struct ibv_recv_wr *recv = receive(b, 1000 * qp, 1000);

			wr[i] = request(a, IBV_WR_SEND, 1000 * i, 0, 1 + random_below(1000));
			wr[i]->wr_id = recv->wr_id = qp;
			awaited |= 1ull << qp;
			post_receive(&to[qp], recv);
			model(a, wr[i], recv);
		}
		for (int i = 0; i < BURST; i++) {
			post(&from[wr[i]->wr_id], wr[i]);
			expect_done(&from[wr[i]->wr_id], wr[i], IBV_WC_SUCCESS);
		}
		while (b->here && awaited) {
			struct ibv_wc wc = variant("asleep") ? sleep_for_a_completion(b) :
							       await_completion(b->recv_cq);

			CHECK(!wc.status && wc.wr_id < QPS && awaited >> wc.wr_id & 1);
			CHECK_EQ(wc.qp_num, to[wc.wr_id].card.qp_num);
			awaited ^= 1ull << wc.wr_id;
		}
		verify(b);
	}
}
