/* The other process is killed at each step of a connection. */
#include "fixture/cm.h"
#include "fixture/process.h"

/* A listener in the process that passes true, and in the other a caller that has sent its request. */
static struct rdma_cm_id *listener_or_caller(bool listens)
{
	struct sockaddr *own = reachable_address();
	struct rdma_cm_id *id = listens ? listening_id(own) : NULL;
	uint16_t port = listens ? ntohs(rdma_get_src_port(id)) : 0;

	need_ib_transport();
	share(listens, &port, sizeof(port));
	if (!listens)
		OK(rdma_connect(id = with_qp(routed_id(with_port(own, port))), terms(0)));
	return id;
}

static void wait_to_be_killed(void)
{
	meet();
	pause();
}

static void kill_when_ready(void)
{
	meet();
	kill_child();
}

/* The survivor can still listen, call and accept. */
static void check_all_is_well(void)
{
	struct link link = established_link();

	check_delivery(link.caller->qp, link.callee->qp);
}

static void be_the_callee(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *callee;

	CHECK(readable_within(listener->channel->fd, WAIT_MS));
	if (variant("unread"))
		return;
	callee = await(listener, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
	if (variant("read"))
		return;
	OK(rdma_accept(with_qp(callee), terms(0)));
	if (variant("accepted"))
		return;
	await(callee, RDMA_CM_EVENT_ESTABLISHED);
	if (variant("disconnecting"))
		await(callee, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(callee, "unread read accepted established disconnecting")
{
	bool parent = split_process();
	struct rdma_cm_id *id = listener_or_caller(!parent);

	if (!parent) {
		be_the_callee(id);
		wait_to_be_killed();
	}
	if (variant("established") || variant("disconnecting")) {
		await(id, RDMA_CM_EVENT_ESTABLISHED);
		if (variant("disconnecting"))
			OK(rdma_disconnect(id));
		kill_when_ready();
		await(id, RDMA_CM_EVENT_DISCONNECTED);
	} else if (variant("accepted")) {
		struct rdma_cm_event *event;
		bool failed;

		/* The reply is read either before the rejection arrives, or too late. */
		CHECK(readable_within(id->channel->fd, WAIT_MS));
		kill_when_ready();
		event = next_event(id->channel);
		failed = event->event != RDMA_CM_EVENT_ESTABLISHED;
		CHECK(!failed || (event->event == RDMA_CM_EVENT_CONNECT_ERROR && event->status));
		OK(rdma_ack_cm_event(event));
		if (!failed) {
			event = next_event(id->channel);
			CHECK(event->event == RDMA_CM_EVENT_REJECTED ||
			      event->event == RDMA_CM_EVENT_DISCONNECTED);
			OK(rdma_ack_cm_event(event));
		}
	} else {
		kill_when_ready();
		await_rejection(id, REJECT_CONSUMER);
	}
	check_all_is_well();
}

CASE(caller, "requested answered established disconnecting")
{
	bool parent = split_process();
	struct rdma_cm_id *id = listener_or_caller(parent), *callee;

	if (!parent) {
		if (variant("answered"))
			CHECK(readable_within(id->channel->fd, WAIT_MS));
		else if (!variant("requested"))
			await(id, RDMA_CM_EVENT_ESTABLISHED);
		if (variant("disconnecting"))
			await(id, RDMA_CM_EVENT_DISCONNECTED);
		wait_to_be_killed();
	}
	callee = with_qp(await(id, RDMA_CM_EVENT_CONNECT_REQUEST)->id);
	if (variant("requested")) {
		/* A request hears nothing before it is accepted, and then either call or event tells. */
		kill_when_ready();
		expect_silence(callee->channel);
		if (!rdma_accept(callee, terms(0))) {
			struct rdma_cm_event *event = next_event(callee->channel);

			CHECK(event->id == callee && event->event == RDMA_CM_EVENT_REJECTED);
			OK(rdma_ack_cm_event(event));
		}
	} else if (variant("answered")) {
		OK(rdma_accept(callee, terms(0)));
		kill_when_ready();
		await_rejection(callee, REJECT_CONSUMER);
	} else {
		OK(rdma_accept(callee, terms(0)));
		await(callee, RDMA_CM_EVENT_ESTABLISHED);
		if (variant("disconnecting"))
			OK(rdma_disconnect(callee));
		kill_when_ready();
		await(callee, RDMA_CM_EVENT_DISCONNECTED);
	}
	check_all_is_well();
}
