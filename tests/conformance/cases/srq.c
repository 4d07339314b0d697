/* Shared receive queues. */
#include "fixture/fakehca.h"
#include "fixture/vendor.h"
#include "fixture/work.h"

CASE(create, "ioctl noioctl")
{
	struct ibv_srq_init_attr init = { &init, { .max_wr = 37, .max_sge = 2 } };
	struct ibv_pd *pd = new_pd();
	struct ibv_srq_attr attr;
	struct ibv_srq *srq;

	NEED(dut()->attr.max_srq, "no SRQs");
	srq = OWN(ibv_create_srq(pd, &init));
	CHECK(srq->context == context() && srq->pd == pd && srq->srq_context == &init);
	CHECK(init.attr.max_wr >= 37 && init.attr.max_sge >= 2);
	OK_OR_SKIP(ibv_query_srq(srq, &attr));
	CHECK(attr.max_wr >= 37 && attr.max_sge >= 2 && !attr.srq_limit);
	attr.srq_limit = 5;
	OK(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
	attr.srq_limit = 0;
	OK(ibv_query_srq(srq, &attr));
	CHECK_EQ(attr.srq_limit, 5);
}

CASE(beyond_the_devices_limits, "wr sge")
{
	struct ibv_srq_init_attr init = { .attr = { 1, 1, 0 } };

	NEED(dut()->attr.max_srq, "no SRQs");
	NEED(!is_fakehca(), "fakehca enforces no limits");
	init.attr.max_wr += variant("wr") ? dut()->attr.max_srq_wr : 0;
	init.attr.max_sge += variant("sge") ? dut()->attr.max_srq_sge : 0;
	FAILS_WITH(ibv_create_srq(new_pd(), &init), NULL, EINVAL);
}

CASE(its_qp_takes_no_receives, "srq")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_recv_wr *bad;

	CHECK(is_refusal(ibv_post_recv(a->peer->qp, receive(a->peer, 1000, 100), &bad)));
	move(a, IBV_WR_SEND, 0, 0, 100);
}

/* Receives go in the order posted to whichever QP needs one, and outlive a QP's error. */
CASE(two_qps, "srq")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer, looped = *b;
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, b->recv_cq);
	struct ibv_recv_wr *recv[6];

	need_ib_transport();
	init.srq = b->srq;
	init.send_cq = b->send_cq;
	looped.qp = OWN(ibv_create_qp(b->pd, &init));
	looped.peer = &looped;
	looped.card.qp_num = looped.attr.dest_qp_num = looped.qp->qp_num;
	looped.attr.rq_psn = looped.attr.sq_psn;
	bring_up_to(&looped, IBV_QPS_RTS);
	for (int i = 0; i < 6; i++)
		post_receive(b, recv[i] = receive(b, 100 * i, 100));
	for (int i = 0; i < 6; i++) {
		struct end *from = i % 2 && i < 4 ? &looped : a;

		if (i == 4)
			move_to(&looped, IBV_QPS_ERR);
		transfer_posted(from, request(from, IBV_WR_SEND, 5000 + 100 * i, 0, 100), recv[i]);
	}
}

CASE(resize_keeps_receives, "srq")
{
	struct end *a = connected_pair((struct shape){ .depth = 4 }), *b = a->peer;
	struct ibv_recv_wr *recv[100];

	NEED(dut()->attr.device_cap_flags & IBV_DEVICE_SRQ_RESIZE, "no SRQ resizing");
	move(a, IBV_WR_SEND, 0, 20000, 100);
	for (size_t i = 0; i < COUNT(recv); i++) {
		if (i == 3)
			OK(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ .max_wr = 100 },
					  IBV_SRQ_MAX_WR));
		post_receive(b, recv[i] = receive(b, 100 * i, 100));
	}
	for (size_t i = 0; i < COUNT(recv); i++)
		transfer_posted(a, request(a, IBV_WR_SEND, 100 * i, 0, 100), recv[i]);
}
