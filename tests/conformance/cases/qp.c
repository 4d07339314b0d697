/* Creating a QP, and its state machine. */
#include "fixture/fakehca.h"
#include "fixture/vendor.h"
#include "fixture/work.h"

static struct end *ib_end(void)
{
	need_ib_transport();
	return new_end((struct shape){});
}

static void expect_refused(struct end *end, enum ibv_qp_state state, int mask)
{
	enum ibv_qp_state before = end->qp->state;

	int error = try_move_to(end, state, mask);

	/* To EFA's driver, an attribute that none of its QPs has is unsupported. */
	CHECK_EQ(error, error == EOPNOTSUPP && is_efa() ? EOPNOTSUPP : EINVAL);
	CHECK_EQ(end->qp->state, before);
	CHECK_EQ(state_of(end), before);
}

CASE(create, "ioctl noioctl", "rc rc-srq rc-ex")
{
	struct end *end = new_end((struct shape){ .depth = 37, .signal_all = true });
	struct ibv_qp_cap cap = end->card.cap;
	struct ibv_qp *qp = end->qp;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK(qp->context == context() && qp->pd == end->pd && qp->qp_context == end);
	CHECK(qp->send_cq == end->send_cq && qp->recv_cq == end->recv_cq && qp->srq == end->srq);
	CHECK(qp->state == IBV_QPS_RESET && qp->qp_type == IBV_QPT_RC && qp->qp_num < 1 << 24);
	CHECK(cap.max_send_wr >= 37 && cap.max_send_sge >= MAX_SGE && cap.max_inline_data >= 64);
	CHECK(end->srq || (cap.max_recv_wr >= 37 && cap.max_recv_sge >= MAX_SGE));
	CHECK(ibv_qp_to_qp_ex(qp) == end->qp_ex);
	OK(ibv_query_qp(qp, &attr, IBV_QP_CAP, &init));
	CHECK(init.qp_context == end && init.send_cq == end->send_cq && init.srq == end->srq);
	CHECK(init.recv_cq == end->recv_cq && init.qp_type == IBV_QPT_RC);
	CHECK(init.sq_sig_all || is_iwarp());
	CHECK(attr.cap.max_send_wr >= 37 && init.cap.max_send_wr >= 37);
}

CASE(beyond_the_devices_limits, "sendwr recvwr sendsge recvsge inline")
{
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, new_cq(1, NULL));
	struct ibv_pd *pd = new_pd();

	NEED(!is_fakehca(), "fakehca enforces no limits");
	init.cap.max_send_wr += variant("sendwr") ? dut()->attr.max_qp_wr : 0;
	init.cap.max_recv_wr += variant("recvwr") ? dut()->attr.max_qp_wr : 0;
	init.cap.max_send_sge += variant("sendsge") ? dut()->attr.max_sge : 0;
	/* The limit is that of both queues, and the receives of an mlx5 have room for more. */
	init.cap.max_recv_sge += variant("recvsge") ? dut()->attr.max_sge << is_mlx5() : 0;
	init.cap.max_inline_data = variant("inline") ? 1 << 20 : 0;
	FAILS_WITH(ibv_create_qp(pd, &init), NULL, EINVAL);
}

CASE(unknown_creation_options, "mask ops type")
{
	struct ibv_cq *cq = new_cq(1, NULL);
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .pd = new_pd(),
		.qp_type = variant("type") ? 77 : IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS |
			     (variant("mask") ? 1 << 30 : 0),
		.send_ops_flags = variant("ops") ? 1ull << 40 : IBV_QP_EX_WITH_SEND,
	};

	/* libmlx5 leaves errno as it is. */
	errno = variant("mask") && is_mlx5() ? EINVAL : 0;
	CHECK(!ibv_create_qp_ex(context(), &init));
	CHECK(errno == EOPNOTSUPP || errno == EINVAL);
}

CASE(each_required_attribute, "rc uc ud")
{
	struct end *end = ib_end();

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		int mask = required_attributes(end->type, state);

		for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1) {
			doing("state %d without attribute %#x", state, bit);
			if (mask & bit)
				expect_refused(end, state, mask & ~bit);
		}
		move_to(end, state);
	}
}

CASE(forbidden_attributes, "rc uc ud")
{
	static const int forbidden[] = {
		[IBV_QPS_INIT] = IBV_QP_SQ_PSN, [IBV_QPS_RTR] = IBV_QP_SQ_PSN,
		[IBV_QPS_RTS] = IBV_QP_RQ_PSN,
	};
	struct end *end = ib_end();

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		int mask = required_attributes(end->type, state);

		doing("into state %d", state);
		expect_refused(end, state, mask | forbidden[state]);
		expect_refused(end, state,
			       mask | (end->type == IBV_QPT_UD ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY));
		move_to(end, state);
	}
}

CASE(illegal_transitions, "rc uc ud")
{
	static const struct { enum ibv_qp_state from, to; } illegal[] = {
		{ IBV_QPS_RESET, IBV_QPS_RTR }, { IBV_QPS_RESET, IBV_QPS_RTS },
		{ IBV_QPS_RESET, IBV_QPS_SQD }, { IBV_QPS_INIT, IBV_QPS_RTS },
		{ IBV_QPS_INIT, IBV_QPS_SQD },	{ IBV_QPS_RTR, IBV_QPS_INIT },
		{ IBV_QPS_RTR, IBV_QPS_RTR },	{ IBV_QPS_RTS, IBV_QPS_INIT },
		{ IBV_QPS_RTS, IBV_QPS_RTR },	{ IBV_QPS_RTS, IBV_QPS_SQE },
		{ IBV_QPS_ERR, IBV_QPS_INIT },	{ IBV_QPS_ERR, IBV_QPS_RTR },
		{ IBV_QPS_ERR, IBV_QPS_RTS },	{ IBV_QPS_ERR, 42 },
	};
	struct end *end = ib_end();

	for (size_t i = 0; i < COUNT(illegal); i++) {
		doing("from state %d to %d", illegal[i].from, illegal[i].to);
		if (end->qp->state != illegal[i].from)
			move_to(end, illegal[i].from);
		expect_refused(end, illegal[i].to, required_attributes(end->type, illegal[i].to));
	}
}

CASE(error_and_reset_from_any_state, "rc uc ud")
{
	struct end *end = ib_end();

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		bring_up_to(end, state);
		move_to(end, IBV_QPS_RESET);
		bring_up_to(end, state);
		CHECK_EQ(state_of(end), state);
		move_to(end, IBV_QPS_ERR);
		CHECK_EQ(state_of(end), IBV_QPS_ERR);
		move_to(end, IBV_QPS_RESET);
	}
}

CASE(bad_values, "port mtu reads")
{
	struct end *end = ib_end();
	enum ibv_qp_state state = variant("port") ? IBV_QPS_INIT :
				  variant("mtu") ? IBV_QPS_RTR : IBV_QPS_RTS;

	NEED(variant("port") || !is_fakehca(), "fakehca enforces no limits");
	NEED(dut()->attr.max_qp_init_rd_atom < UINT8_MAX, "any number of reads is allowed");
	bring_up_to(end, state - 1);
	if (variant("port"))
		end->attr.port_num = dut()->attr.phys_port_cnt + 1;
	else if (variant("mtu"))
		end->attr.path_mtu = IBV_MTU_4096 + 1;
	else
		end->attr.max_rd_atomic = dut()->attr.max_qp_init_rd_atom + 1;
	expect_refused(end, state, required_attributes(end->type, state));
}

CASE(roce_path, "nogrh emptygid")
{
	struct end *end = ib_end();

	NEED(is_roce(), "needs RoCE");
	move_to(end, IBV_QPS_INIT);
	end->attr.ah_attr.is_global = !variant("nogrh");
	end->attr.ah_attr.grh.sgid_index = last_gid_index();
	CHECK_EQ(try_move_to(end, IBV_QPS_RTR, required_attributes(end->type, IBV_QPS_RTR)),
		 variant("nogrh") ? EINVAL : ENODATA);
}

CASE(query_returns_what_was_set, "ioctl noioctl")
{
	struct end *end = ib_end();
	const struct ibv_qp_attr *set = &end->attr;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr got;
	int mask = 0;

	NEED(!is_fakehca(), "fakehca keeps no attributes");
	end->attr.rq_psn = 0xabcdef;
	end->attr.retry_cnt = 5;
	end->attr.rnr_retry = 6;
	end->attr.max_rd_atomic = 2;
	end->attr.ah_attr.sl = 3;
	bring_up_to(end, IBV_QPS_RTS);
	end->attr.min_rnr_timer = 9;
	OK(ibv_modify_qp(end->qp, &end->attr, IBV_QP_MIN_RNR_TIMER));
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		mask |= required_attributes(end->type, state);
	OK(ibv_query_qp(end->qp, &got, mask, &init));
#define SAME(field) CHECK_EQ(got.field, set->field)
	SAME(qp_state); SAME(port_num); SAME(pkey_index); SAME(qp_access_flags); SAME(path_mtu);
	SAME(dest_qp_num); SAME(rq_psn); SAME(sq_psn); SAME(max_rd_atomic); SAME(max_dest_rd_atomic);
	SAME(min_rnr_timer); SAME(timeout); SAME(retry_cnt); SAME(rnr_retry);
	SAME(ah_attr.is_global); SAME(ah_attr.port_num); SAME(ah_attr.grh.sgid_index);
	CHECK(is_roce() || (got.ah_attr.dlid == set->ah_attr.dlid && got.ah_attr.sl == 3));
	CHECK_SAME(got.ah_attr.grh.dgid, set->ah_attr.grh.dgid);
}

CASE(data_in_order)
{
	struct end *end = new_end((struct shape){});
	int answer = ibv_query_qp_data_in_order(end->qp, IBV_WR_RDMA_WRITE, 0);

	CHECK(answer == 0 || answer == 1);
	CHECK_EQ(ibv_query_qp_data_in_order(end->qp, IBV_WR_RDMA_WRITE, 1 << 30), 0);
}
