/* Connections whose QPs the library moves: their events, their terms, and their refusal. */
#include "fixture/cm.h"
#include "fixture/work.h"

/* What InfiniBand's messages hold. An IP address takes 36 of the request's 92 bytes. */
enum { REQUEST_ROOM = 56, REPLY_ROOM = 196, REJECT_ROOM = 148 };

static void expect_qp_state(struct rdma_cm_id *id, enum ibv_qp_state state)
{
	if (!is_iwarp())
		CHECK_EQ(attributes_of(id->qp).qp_state, state);
}

CASE(request_to_traffic, "ipv4 ipv6 linklocal gid ipv4-wildcard ipv6-wildcard")
{
	struct sockaddr *address = reachable_address();
	struct link link = {
		.listener = listening_id(variant("wildcard") ? wildcard(address->sa_family) : address),
	};

	address = with_port(address, ntohs(rdma_get_src_port(link.listener)));
	link.caller = with_qp(routed_id(address));
	expect_qp_state(link.caller, IBV_QPS_INIT);
	send_request(&link, terms(0));
	CHECK(link.callee != link.listener && !link.callee->qp);
	CHECK(link.callee->channel == link.listener->channel);
	CHECK(link.callee->context == link.listener->context);
	CHECK(link.callee->verbs == link.caller->verbs && link.callee->pd == link.caller->pd);
	CHECK_EQ(link.callee->ps, RDMA_PS_TCP);
	CHECK_EQ(link.callee->port_num, options.port);
	CHECK_EQ(link.callee->route.num_paths, !is_iwarp());
	CHECK_STR(host_of(rdma_get_local_addr(link.callee)), host_of(address));
	CHECK_EQ(rdma_get_src_port(link.callee), rdma_get_src_port(link.listener));
	CHECK_STR(host_of(rdma_get_peer_addr(link.callee)), host_of(address));
	/* A request carries no scope, and one to a GID no source port. */
	if (!variant("gid") && !variant("linklocal"))
		CHECK_ADDRESS(rdma_get_peer_addr(link.callee), rdma_get_local_addr(link.caller));
	expect_silence(link.caller->channel);

	accept_request(&link, terms(0));
	expect_qp_state(link.caller, IBV_QPS_RTS);
	expect_qp_state(link.callee, IBV_QPS_RTS);
	check_delivery(link.caller->qp, link.callee->qp);
	check_delivery(link.callee->qp, link.caller->qp);
}

/* The caller's reading of the reply is what establishes the other end. */
CASE(callee_is_established_last)
{
	struct link link = requested_link();

	need_ib_transport();
	OK(rdma_accept(with_qp(link.callee), terms(0)));
	expect_qp_state(link.callee, IBV_QPS_RTS);
	CHECK(readable_within(link.caller->channel->fd, WAIT_MS));
	expect_silence(link.callee->channel);
	await(link.caller, RDMA_CM_EVENT_ESTABLISHED);
	await(link.callee, RDMA_CM_EVENT_ESTABLISHED);
}

CASE(disconnect, "caller callee")
{
	struct link link = established_link();
	struct rdma_cm_id *first = variant("caller") ? link.caller : link.callee;
	struct rdma_cm_id *second = variant("caller") ? link.callee : link.caller;
	struct ibv_mr *buffer = new_buffer(first->pd, 8);

	OK(rdma_post_recv(first, NULL, buffer->addr, 8, buffer));
	OK(rdma_disconnect(first));
	CHECK_EQ(await_completion(first->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
	await(second, RDMA_CM_EVENT_DISCONNECTED);
	if (is_iwarp()) {
		await(first, RDMA_CM_EVENT_DISCONNECTED);
		return;
	}
	/* Until the second end answers, its QP works and the first end hears nothing. */
	expect_qp_state(second, IBV_QPS_RTS);
	expect_silence(first->channel);
	OK(rdma_disconnect(second));
	expect_qp_state(second, IBV_QPS_ERR);
	await(first, RDMA_CM_EVENT_DISCONNECTED);
	await(first, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	await(second, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	expect_silence(first->channel);
}

CASE(both_disconnect_at_once)
{
	struct link link = established_link();

	need_ib_transport();
	OK(rdma_disconnect(link.caller));
	OK(rdma_disconnect(link.callee));
	await(link.caller, RDMA_CM_EVENT_DISCONNECTED);
	await(link.callee, RDMA_CM_EVENT_DISCONNECTED);
	OK(rdma_disconnect(link.caller));
}

CASE(destroying_disconnects, "caller callee")
{
	struct link link = established_link();

	release(variant("caller") ? link.caller : link.callee);
	await(variant("caller") ? link.callee : link.caller, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(connection_outlives_its_listener)
{
	struct link link = established_link();

	release(link.listener);
	expect_silence(link.caller->channel);
	check_delivery(link.caller->qp, link.callee->qp);
}

/* Each side is told the other's terms from its own point of view. */
CASE(terms_reach_the_qps)
{
	struct link link = routed_link();
	struct rdma_conn_param asked = {
		.responder_resources = 4, .initiator_depth = 8, .flow_control = 1, .retry_count = 5,
		.rnr_retry_count = 3,
	}, granted = { .responder_resources = 2, .initiator_depth = 1, .rnr_retry_count = 6 }, seen;
	struct ibv_qp_attr caller, callee;

	need_ib_transport();
	with_qp(link.caller);
	send_request(&link, &asked);
	seen = link.request->param.conn;
	CHECK(seen.responder_resources == 8 && seen.initiator_depth == 4);
	CHECK(seen.retry_count == 5 && seen.rnr_retry_count == 3 && seen.flow_control && !seen.srq);
	CHECK_EQ(seen.qp_num, link.caller->qp->qp_num);
	seen = accept_request(&link, &granted)->param.conn;
	CHECK(seen.responder_resources == 1 && seen.initiator_depth == 2);
	CHECK(seen.rnr_retry_count == 6 && !seen.flow_control && !seen.srq);
	CHECK_EQ(seen.qp_num, link.callee->qp->qp_num);

	caller = attributes_of(link.caller->qp);
	callee = attributes_of(link.callee->qp);
	CHECK_EQ(caller.dest_qp_num, link.callee->qp->qp_num);
	CHECK_EQ(callee.dest_qp_num, link.caller->qp->qp_num);
	CHECK(caller.max_rd_atomic == 2 && callee.max_dest_rd_atomic == 2);
	CHECK(callee.max_rd_atomic == 1 && caller.max_dest_rd_atomic == 1);
	CHECK(caller.retry_cnt == 5 && callee.retry_cnt == 5);
	CHECK(caller.rnr_retry == 6 && callee.rnr_retry == 3);
	CHECK(caller.qp_access_flags & callee.qp_access_flags & IBV_ACCESS_REMOTE_READ);
}

CASE(no_terms_ask_for_the_most)
{
	struct link link = routed_link();

	need_ib_transport();
	FAILS_WITH(rdma_connect(link.caller, NULL), -1, EINVAL);
	with_qp(link.caller);
	if (dut()->attr.max_qp_rd_atom < RDMA_MAX_RESP_RES - 1) {
		struct rdma_conn_param greedy = { .responder_resources = RDMA_MAX_RESP_RES - 1 };

		FAILS_WITH(rdma_connect(link.caller, &greedy), -1, EINVAL);
	}
	send_request(&link, NULL);
	CHECK_EQ(link.request->param.conn.initiator_depth, dut()->attr.max_qp_rd_atom);
	CHECK_EQ(link.request->param.conn.responder_resources, dut()->attr.max_qp_init_rd_atom);
	CHECK_EQ(link.request->param.conn.retry_count, 7);
	accept_request(&link, NULL);
	CHECK_EQ(attributes_of(link.callee->qp).max_rd_atomic, dut()->attr.max_qp_rd_atom);
}

CASE(private_data, "short full")
{
	struct link link = routed_link();
	uint8_t asked = variant("full") ? REQUEST_ROOM : 5, answered = variant("full") ? REPLY_ROOM : 9;

	with_qp(link.caller);
	send_request(&link, terms(asked));
	check_private_data(link.request, asked, REQUEST_ROOM);
	check_private_data(accept_request(&link, terms(answered)), answered, REPLY_ROOM);
}

CASE(private_data_too_long, "connect accept reject")
{
	struct link link = routed_link();

	need_ib_transport();
	with_qp(link.caller);
	if (variant("connect")) {
		FAILS_WITH(rdma_connect(link.caller, terms(REQUEST_ROOM + 1)), -1, EINVAL);
		expect_silence(link.listener->channel);
		return;
	}
	send_request(&link, terms(0));
	if (variant("accept")) {
		FAILS_WITH(rdma_accept(with_qp(link.callee), terms(REPLY_ROOM + 1)), -1, EINVAL);
		expect_qp_state(link.callee, IBV_QPS_ERR);
	} else {
		FAILS_WITH(rdma_reject(link.callee, private_bytes(), REJECT_ROOM + 1), -1, EINVAL);
		OK(rdma_reject(link.callee, NULL, 0));
	}
	await_rejection(link.caller, REJECT_CONSUMER);
}

CASE(rejected, "plain ece")
{
	struct link link = requested_link();
	struct rdma_cm_event *event;

	OK((variant("ece") ? rdma_reject_ece : rdma_reject)(link.callee, private_bytes(), REJECT_ROOM));
	event = await_rejection(link.caller, variant("ece") ? REJECT_OPTION : REJECT_CONSUMER);
	check_private_data(event, REJECT_ROOM, REJECT_ROOM);
	expect_qp_state(link.caller, IBV_QPS_ERR);
	expect_silence(link.listener->channel);
}

CASE(nobody_listens, "bound gone")
{
	struct rdma_cm_id *absent = (variant("bound") ? bound_id : listening_id)(reachable_address());
	struct rdma_cm_id *caller = with_qp(routed_id(rdma_get_local_addr(absent)));

	if (variant("gone"))
		release(absent);
	/* iWARP may learn it from TCP before the call returns. */
	if (rdma_connect(caller, terms(0)))
		CHECK(errno == ECONNREFUSED && is_iwarp());
	else
		await_rejection(caller, REJECT_NO_LISTENER);
}

CASE(dropped_request_is_rejected, "read unread")
{
	struct link link = routed_link();

	need_ib_transport();
	OK(rdma_connect(with_qp(link.caller), terms(0)));
	CHECK(readable_within(link.listener->channel->fd, WAIT_MS));
	release(variant("read") ? await(link.listener, RDMA_CM_EVENT_CONNECT_REQUEST)->id :
				  link.listener);
	await_rejection(link.caller, REJECT_CONSUMER);
}

CASE(requests_wait_in_the_backlog)
{
	struct link links[12] = { routed_link() };
	struct rdma_cm_id *listener = links[0].listener;

	for (uint8_t i = 0; i < COUNT(links); i++) {
		struct rdma_conn_param param = { .private_data = &i, .private_data_len = 1 };

		links[i].caller = with_qp(routed_id(rdma_get_local_addr(listener)));
		OK(rdma_connect(links[i].caller, &param));
	}
	for (size_t i = 0; i < COUNT(links); i++) {
		struct rdma_cm_event *request = await(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
		uint8_t index = *(const uint8_t *)request->param.conn.private_data;

		CHECK(index < COUNT(links) && !links[index].callee);
		links[index].callee = request->id;
	}
	for (size_t i = COUNT(links); i--;) {
		accept_request(&links[i], terms(0));
		check_delivery(links[i].caller->qp, links[i].callee->qp);
	}
}

/* One that finds the backlog full is not refused, and arrives once there is room. */
CASE(request_waits_for_the_backlog)
{
	struct link first = { .listener = bound_id(reachable_address()) }, second = first;

	need_ib_transport();
	OK(rdma_listen(first.listener, 1));
	first.caller = with_qp(routed_id(rdma_get_local_addr(first.listener)));
	second.caller = with_qp(routed_id(rdma_get_local_addr(first.listener)));
	OK(rdma_connect(first.caller, terms(0)));
	CHECK(readable_within(first.listener->channel->fd, WAIT_MS));
	OK(rdma_connect(second.caller, terms(0)));
	expect_silence(second.caller->channel);
	first.callee = await(first.listener, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
	second.callee = await(first.listener, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
	accept_request(&first, terms(0));
	accept_request(&second, terms(0));
}

/* The child holds a copy of every descriptor, and takes part in nothing. */
CASE(forked_child_holds_nothing_open)
{
	struct link link = established_link();
	struct sockaddr *address = with_port(rdma_get_local_addr(link.listener),
					     ntohs(rdma_get_src_port(link.listener)));

	need_ib_transport();
	if (!split_process())
		pause();
	release(link.callee);
	await(link.caller, RDMA_CM_EVENT_DISCONNECTED);
	release(link.listener);
	link.caller = with_qp(routed_id(address));
	OK(rdma_connect(link.caller, terms(0)));
	await_rejection(link.caller, REJECT_NO_LISTENER);
	listening_id(address);
	kill_child();
}
