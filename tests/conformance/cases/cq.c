/* Creating, polling and resizing CQs. */
#include "fixture/fakehca.h"
#include "fixture/work.h"

/* Leaves `count` completions, with ids from `first`, on the send CQ. */
static void complete(struct end *end, uint64_t first, int count)
{
	for (int i = 0; i < count; i++) {
		struct ibv_send_wr *wr = request(end, IBV_WR_RDMA_WRITE, 0, 0, 8);

		wr->wr_id = first + i;
		post(end, wr);
		model(end, wr, NULL);
	}
	/* A message that makes the round trip shows that the writes have completed. */
	for (int hop = 0; hop < 2; hop++, end = end->peer) {
		struct ibv_send_wr *wr = request(end, IBV_WR_SEND, 100, 0, 1);
		struct ibv_recv_wr *recv = receive_for(wr, end->peer, 100);

		wr->send_flags = 0;
		post_receive(end->peer, recv);
		post(end, wr);
		model(end, wr, recv);
		expect_arrival(end->peer, recv, wr);
	}
	sleep_ms(QUIET_MS);
}

CASE(create, "ioctl noioctl")
{
	struct ibv_comp_channel *channel = OWN(ibv_create_comp_channel(context()));
	struct ibv_cq *cq = OWN(ibv_create_cq(context(), 100, &channel, channel,
					      context()->num_comp_vectors - 1));
	struct ibv_wc wc;

	CHECK(cq->context == context() && cq->channel == channel && cq->cq_context == &channel);
	CHECK(channel->context == context() && cq->cqe >= 100);
	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);
}

CASE(bad_arguments, "empty negative huge vector")
{
	int entries = variant("empty") ? 0 : variant("negative") ? -1 :
		      variant("huge") ? dut()->attr.max_cqe + 1 : 1;

	NEED(variant("vector") || !is_fakehca(), "fakehca enforces no limits");
	FAILS_WITH(ibv_create_cq(context(), entries, NULL, NULL,
				 variant("vector") ? context()->num_comp_vectors : 0), NULL, EINVAL);
}

CASE(unknown_fields_are_refused)
{
	struct ibv_cq_init_attr_ex init = { .cqe = 1, .wc_flags = 1ull << 40 };

	FAILS_WITH(ibv_create_cq_ex(context(), &init), NULL, EOPNOTSUPP);
}

CASE(poll_takes_no_more_than_asked)
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_wc wc[8] = { [3].wr_id = 99 };

	complete(a, 0, 7);
	CHECK_EQ(ibv_poll_cq(a->send_cq, 0, wc), 0);
	CHECK_EQ(ibv_poll_cq(a->send_cq, 3, wc), 3);
	CHECK_EQ(wc[3].wr_id, 99);
	CHECK_EQ(ibv_poll_cq(a->send_cq, 5, &wc[3]), 4);
	for (int i = 0; i < 7; i++)
		CHECK_EQ(wc[i].wr_id, i);
}

CASE(extended_poll_consumes_the_last, "excq")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)a->send_cq;
	struct ibv_poll_cq_attr attr = {};

	CHECK_EQ(ibv_start_poll(cq, &attr), ENOENT);
	complete(a, 7, 1);
	OK(ibv_start_poll(cq, &attr));
	CHECK_EQ(cq->wr_id, 7);
	CHECK_EQ(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
	CHECK_EQ(ibv_start_poll(cq, &attr), ENOENT);
	move(a, IBV_WR_SEND, 0, 1000, 100);
}

/* Each batch goes on where the last stopped, whichever call it uses. */
CASE(extended_poll_in_batches, "excq")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)a->send_cq;
	struct ibv_wc wc;

	complete(a, 0, 12);
	for (int id = 0; id < 12; id += 4) {
		OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}));
		for (int i = 0; i < 3; i++) {
			OK(i ? ibv_next_poll(cq) : 0);
			CHECK_EQ(cq->wr_id, id + i);
		}
		ibv_end_poll(cq);
		CHECK_EQ(ibv_poll_cq(a->send_cq, 1, &wc), 1);
		CHECK_EQ(wc.wr_id, id + 3);
	}
	expect_quiet(a);
}

CASE(resize_keeps_completions, "grow shrink", "rc rc-excq")
{
	struct end *a = connected_pair((struct shape){});
	int entries = variant("grow") ? 5000 : 16;

	complete(a, 0, 10);
	CHECK_EQ(await_completion(a->send_cq).wr_id, 0);
	OK_OR_SKIP(ibv_resize_cq(a->send_cq, entries));
	CHECK(a->send_cq->cqe >= entries);
	complete(a, 10, 5);
	for (int id = 1; id < 15; id++)
		CHECK_EQ(await_completion(a->send_cq).wr_id, id);
	expect_quiet(a);
}

CASE(refused_resize_changes_nothing)
{
	struct end *a = connected_pair((struct shape){});

	OK_OR_SKIP(ibv_resize_cq(a->send_cq, 100));
	complete(a, 0, 20);
	CHECK_EQ(ibv_resize_cq(a->send_cq, 2), EINVAL);
	CHECK_EQ(ibv_resize_cq(a->send_cq, dut()->attr.max_cqe + 1), EINVAL);
	for (int id = 0; id < 20; id++)
		CHECK_EQ(await_completion(a->send_cq).wr_id, id);
}

CASE(moderation)
{
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE, { .cq_count = 2, .cq_period = 2 } };
	struct ibv_device_attr_ex caps;

	OK(ibv_query_device_ex(context(), NULL, &caps));
	CHECK_EQ(ibv_modify_cq(new_cq(8, NULL), &attr), caps.cq_mod_caps.max_cq_count ? 0 : EOPNOTSUPP);
}

/* Either the CQ is refused, or the field can be read. */
CASE(optional_field, "timestamp wallclock cvlan flowtag tm")
{
	struct ibv_cq_init_attr_ex init = {
		.cqe = 4,
		.wc_flags = variant("timestamp") ? IBV_WC_EX_WITH_COMPLETION_TIMESTAMP :
			    variant("wallclock") ? IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK :
			    variant("cvlan") ? IBV_WC_EX_WITH_CVLAN :
			    variant("flowtag") ? IBV_WC_EX_WITH_FLOW_TAG : IBV_WC_EX_WITH_TM_INFO,
	};
	struct ibv_cq_ex *cq = OWN_OR_SKIP(ibv_create_cq_ex(context(), &init));
	struct end *end = new_end((struct shape){});
	struct ibv_qp_init_attr qp = small_qp(IBV_QPT_RC, ibv_cq_ex_to_cq(cq));
	struct ibv_wc_tm_info matching;

	end->qp = OWN(ibv_create_qp(end->pd, &qp));
	end->attr.dest_qp_num = end->qp->qp_num;
	bring_up_to(end, IBV_QPS_RTS);
	post(end, request(end, IBV_WR_RDMA_WRITE, 0, 100, 8));
	EVENTUALLY(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}));
	CHECK_EQ(cq->status, IBV_WC_SUCCESS);
	if (variant("timestamp"))
		CHECK(ibv_wc_read_completion_ts(cq));
	else if (variant("wallclock"))
		CHECK(ibv_wc_read_completion_wallclock_ns(cq));
	else if (variant("cvlan"))
		ibv_wc_read_cvlan(cq);
	else if (variant("flowtag"))
		ibv_wc_read_flow_tag(cq);
	else
		ibv_wc_read_tm_info(cq, &matching);
	ibv_end_poll(cq);
}
