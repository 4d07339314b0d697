/* Connections whose QPs the caller moves. */
#include "fixture/cm.h"

static void step(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;

	OK(rdma_init_qp_attr(id, &attr, &mask));
	CHECK(attr.qp_state == state && mask & IBV_QP_STATE);
	OK(ibv_modify_qp(qp, &attr, mask));
}

static void bring_up(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		step(id, qp, state);
}

static struct ibv_qp *separate_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init =
		small_qp(IBV_QPT_RC, OWN(ibv_create_cq(id->verbs, 4, NULL, NULL, 0)));

	return OWN(ibv_create_qp(id->pd, &init));
}

static struct rdma_conn_param *terms_for(const struct ibv_qp *qp, uint8_t private_length)
{
	struct rdma_conn_param *param = terms(private_length);

	param->qp_num = qp->qp_num;
	return param;
}

static struct link ends;
static struct ibv_qp *caller_qp, *callee_qp;

static void prepare(void)
{
	ends = routed_link();
	need_ib_transport();
	caller_qp = separate_qp(ends.caller);
	step(ends.caller, caller_qp, IBV_QPS_INIT);
}

static void answer(void)
{
	struct rdma_cm_event *response;

	callee_qp = separate_qp(ends.callee);
	bring_up(ends.callee, callee_qp);
	OK(rdma_accept(ends.callee, terms_for(callee_qp, 11)));
	response = await(ends.caller, RDMA_CM_EVENT_CONNECT_RESPONSE);
	CHECK_EQ(response->param.conn.qp_num, callee_qp->qp_num);
	check_private_data(response, 11, 196);
}

static void get_as_far_as_the_response(void)
{
	prepare();
	send_request(&ends, terms_for(caller_qp, 0));
	CHECK_EQ(ends.request->param.conn.qp_num, caller_qp->qp_num);
	answer();
}

CASE(establish)
{
	get_as_far_as_the_response();
	bring_up(ends.caller, caller_qp);
	expect_silence(ends.callee->channel);
	OK(rdma_establish(ends.caller));
	await(ends.callee, RDMA_CM_EVENT_ESTABLISHED);
	expect_silence(ends.caller->channel);
	check_delivery(caller_qp, callee_qp);
	check_delivery(callee_qp, caller_qp);

	OK(rdma_disconnect(ends.caller));
	await(ends.callee, RDMA_CM_EVENT_DISCONNECTED);
	CHECK_EQ(attributes_of(caller_qp).qp_state, IBV_QPS_RTS);
}

/* A message that overtakes the last step of the handshake may stand for it. */
CASE(notify)
{
	get_as_far_as_the_response();
	bring_up(ends.caller, caller_qp);
	check_delivery(caller_qp, callee_qp);
	FAILS_WITH(rdma_notify(ends.callee, IBV_EVENT_QP_FATAL), -1, EINVAL);
	OK(rdma_notify(ends.callee, IBV_EVENT_COMM_EST));
	await(ends.callee, RDMA_CM_EVENT_ESTABLISHED);
	FAILS_WITH(rdma_notify(ends.callee, IBV_EVENT_COMM_EST), -1, EISCONN);
	OK(rdma_establish(ends.caller));
	expect_silence(ends.callee->channel);
}

CASE(caller_rejects_the_response)
{
	get_as_far_as_the_response();
	OK(rdma_reject(ends.caller, private_bytes(), 3));
	check_private_data(await_rejection(ends.callee, REJECT_CONSUMER), 3, 148);
}

CASE(attributes_need_the_peer)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
	int mask;

	prepare();
	/* The kernel answers before the request with the state alone, which no QP accepts. */
	CHECK(rdma_init_qp_attr(ends.caller, &attr, &mask) || ibv_modify_qp(caller_qp, &attr, mask));
	FAILS_WITH(rdma_init_qp_attr(new_id(), &attr, &mask), -1, EINVAL);
	FAILS_WITH(rdma_establish(ends.caller), -1, EINVAL);
}

static void expect_remote_ece(struct rdma_cm_id *id, uint32_t vendor, uint32_t offered)
{
	struct ibv_ece ece = { 1, 1, 1 };

	OK(rdma_get_remote_ece(id, &ece));
	CHECK_EQ(ece.vendor_id, vendor);
	CHECK_EQ(ece.options, offered);
	CHECK_EQ(ece.comp_mask, 0);
}

CASE(ece_goes_both_ways)
{
	enum { VENDOR = 0x02c04f };

	prepare();
	expect_remote_ece(ends.caller, 0, 0);
	OK(rdma_set_local_ece(ends.caller, &(struct ibv_ece){ VENDOR, 0x80001234, 0 }));
	send_request(&ends, terms_for(caller_qp, 0));
	expect_remote_ece(ends.callee, VENDOR, 0x80001234);
	OK(rdma_set_local_ece(ends.callee, &(struct ibv_ece){ VENDOR, 0x1030, 0 }));
	answer();
	expect_remote_ece(ends.caller, VENDOR, 0x1030);
}

CASE(not_for_an_id_with_a_qp)
{
	struct rdma_cm_id *id = routed_link().caller;
	struct ibv_ece ece = { .vendor_id = 1 };

	FAILS_WITH(rdma_set_local_ece(id, &(struct ibv_ece){}), -1, EINVAL);
	FAILS_WITH(rdma_set_local_ece(id, &(struct ibv_ece){ 1, 0, 1 }), -1, EINVAL);
	with_qp(id);
	FAILS_WITH(rdma_set_local_ece(id, &ece), -1, EINVAL);
	FAILS_WITH(rdma_get_remote_ece(id, &ece), -1, EINVAL);
	FAILS_WITH(rdma_establish(id), -1, EINVAL);
}
