/* Ids without a channel, whose calls wait for their own events. */
#include "fixture/cm.h"
#include "fixture/task.h"

static struct rdma_cm_id *synchronous_listener(void)
{
	struct sockaddr *address = reachable_address();
	struct rdma_cm_id *id = new_id_on(NULL);

	OK(rdma_bind_addr(id, address));
	OK(rdma_listen(id, 4));
	return id;
}

static void expect_last_event(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	CHECK(id->event && id->event->id == id);
	CHECK_STR(rdma_event_str(id->event->event), rdma_event_str(type));
}

static struct rdma_cm_id *synchronous_caller(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id = new_id_on(NULL);

	OK(rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), WAIT_MS));
	expect_last_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, WAIT_MS));
	expect_last_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return with_qp(id);
}

static void call(void *id)
{
	OK(rdma_connect(id, terms(4)));
	expect_last_event(id, RDMA_CM_EVENT_ESTABLISHED);
}

static void be_refused(void *id)
{
	FAILS_WITH(rdma_connect(id, terms(4)), -1, ECONNREFUSED);
	expect_last_event(id, RDMA_CM_EVENT_REJECTED);
}

static void hang_up(void *id)
{
	OK(rdma_disconnect(id));
	expect_last_event(id, RDMA_CM_EVENT_DISCONNECTED);
}

static struct rdma_cm_id *get_request(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *callee;

	OK(rdma_get_request(listener, &callee));
	expect_last_event(callee, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(callee->event->listen_id == listener && callee->channel != listener->channel);
	return own_id(callee);
}

CASE(connect_and_disconnect)
{
	struct rdma_cm_id *listener = synchronous_listener(), *caller = synchronous_caller(listener);
	struct task *task = start_blocked(call, caller);
	struct rdma_cm_id *callee = get_request(listener);

	check_private_data(callee->event, 4, 56);
	OK(rdma_accept(with_qp(callee), terms(6)));
	expect_last_event(callee, RDMA_CM_EVENT_ESTABLISHED);
	finish_task(task);
	check_private_data(caller->event, 6, 196);
	check_delivery(caller->qp, callee->qp);
	if (is_iwarp())
		return;
	task = start_blocked(hang_up, caller);
	hang_up(callee);
	finish_task(task);
}

CASE(refused)
{
	struct rdma_cm_id *listener = synchronous_listener(), *caller = synchronous_caller(listener);
	struct task *task = start_task(be_refused, caller);

	OK(rdma_reject(get_request(listener), private_bytes(), 2));
	finish_task(task);
	check_private_data(caller->event, 2, 148);
}

CASE(get_request_needs_a_synchronous_listener)
{
	struct rdma_cm_id *callee;

	FAILS_WITH(rdma_get_request(listening_id(own_address()), &callee), -1, EINVAL);
}

static void destroy(void *id)
{
	OK(rdma_destroy_id(id));
}

/* No event follows a datagram's accept, and one that stayed open would hold up the listener's end. */
CASE(accept_acknowledges_the_request, "ud")
{
	struct rdma_cm_id *listener = synchronous_listener(), *caller, *callee;
	struct task *task;

	need_ib_transport();
	task = start_task(call, caller = synchronous_caller(listener));
	callee = with_qp(get_request(listener));
	OK(rdma_accept(callee, terms(0)));
	finish_task(task);
	CHECK_EQ(caller->event->param.ud.qp_num, callee->qp->qp_num);
	CHECK(!callee->event);
	disown(listener);
	finish_task(start_task(destroy, listener));
}

static int destroy_endpoint(void *id)
{
	rdma_destroy_ep(id);
	return 0;
}

static struct rdma_cm_id *new_endpoint(const struct sockaddr *address, int flags)
{
	struct rdma_addrinfo hints = {
		.ai_flags = flags | RAI_NUMERICHOST, .ai_port_space = RDMA_PS_TCP,
	}, *info;
	struct ibv_qp_init_attr init = { .cap = { 4, 4, 1, 1, 0 } };
	struct rdma_cm_id *id;
	char port[8];

	snprintf(port, sizeof(port), "%u", port_of(address));
	OK(rdma_getaddrinfo(host_of(address), port, &hints, &info));
	OK(rdma_create_ep(&id, info, NULL, &init));
	rdma_freeaddrinfo(info);
	defer(destroy_endpoint, id, "rdma_create_ep");
	return id;
}

/* A passive endpoint keeps the QP's attributes for its requests. */
CASE(endpoints, "ipv4 ipv6")
{
	struct rdma_cm_id *listener = new_endpoint(reachable_address(), RAI_PASSIVE), *caller, *callee;
	struct task *task;

	CHECK(!listener->qp);
	OK(rdma_listen(listener, 1));
	caller = new_endpoint(rdma_get_local_addr(listener), 0);
	CHECK(caller->qp && caller->qp->qp_type == IBV_QPT_RC && caller->recv_cq);
	CHECK_ADDRESS(rdma_get_peer_addr(caller), rdma_get_local_addr(listener));
	task = start_task(call, caller);
	callee = get_request(listener);
	CHECK(callee->qp && callee->qp->qp_type == IBV_QPT_RC && callee->recv_cq);
	OK(rdma_accept(callee, NULL));
	finish_task(task);
	check_delivery(caller->qp, callee->qp);
}

CASE(endpoint_on_a_taken_port)
{
	struct sockaddr *taken = rdma_get_local_addr(listening_id(wildcard(own_address()->sa_family)));
	struct rdma_addrinfo info = {
		.ai_flags = RAI_PASSIVE, .ai_family = taken->sa_family, .ai_qp_type = IBV_QPT_RC,
		.ai_port_space = RDMA_PS_TCP, .ai_src_addr = taken, .ai_src_len = size_of(taken),
	};
	struct rdma_cm_id *id;

	FAILS_WITH(rdma_create_ep(&id, &info, NULL, NULL), -1, EADDRNOTAVAIL);
}
