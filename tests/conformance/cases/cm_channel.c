/* The event channel: waiting on it, acknowledging, and moving ids between channels. */
#include "fixture/cm.h"
#include "fixture/task.h"

#include <fcntl.h>

/* An id whose ADDR_RESOLVED waits on its channel. */
static struct rdma_cm_id *id_with_an_event(void)
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *id = new_id();

	OK(rdma_resolve_addr(id, NULL, address, WAIT_MS));
	CHECK(readable_within(id->channel->fd, WAIT_MS));
	return id;
}

CASE(event_names)
{
	static const char *const names[] = {
		"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST",
		"CONNECT_RESPONSE", "CONNECT_ERROR", "UNREACHABLE", "REJECTED", "ESTABLISHED",
		"DISCONNECTED", "DEVICE_REMOVAL", "MULTICAST_JOIN", "MULTICAST_ERROR", "ADDR_CHANGE",
		"TIMEWAIT_EXIT",
	};
	char name[64];

	for (size_t i = 0; i < COUNT(names); i++) {
		snprintf(name, sizeof(name), "RDMA_CM_EVENT_%s", names[i]);
		CHECK_STR(rdma_event_str(i), name);
	}
	CHECK_STR(rdma_event_str(99), "UNKNOWN EVENT");
	CHECK_STR(rdma_event_str(-1), "UNKNOWN EVENT");
}

CASE(nonblocking)
{
	struct rdma_cm_id *id = id_with_an_event(), *second = new_id_on(id->channel);
	struct rdma_cm_event *event;

	CHECK(fcntl(id->channel->fd, F_GETFD) & FD_CLOEXEC);
	set_nonblocking(id->channel->fd);
	OK(rdma_resolve_addr(second, NULL, own_address(), WAIT_MS));
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	await(second, RDMA_CM_EVENT_ADDR_RESOLVED);
	expect_silence(id->channel);
	FAILS_WITH(rdma_get_cm_event(id->channel, &event), -1, EAGAIN);
	FAILS_WITH(rdma_get_cm_event(id->channel, NULL), -1, EINVAL);
	FAILS_WITH(rdma_ack_cm_event(NULL), -1, EINVAL);
}

static void read_one(void *channel)
{
	struct rdma_cm_event *event;

	OK(rdma_get_cm_event(channel, &event));
	CHECK_EQ(event->event, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_ack_cm_event(event));
}

CASE(each_waiter_gets_one_event)
{
	struct sockaddr *address = own_address();
	struct rdma_event_channel *channel = new_channel();
	struct task *readers[3];

	for (size_t i = 0; i < COUNT(readers); i++)
		readers[i] = start_blocked(read_one, channel);
	for (size_t i = 0; i < COUNT(readers); i++)
		OK(rdma_resolve_addr(new_id_on(channel), NULL, address, WAIT_MS));
	for (size_t i = 0; i < COUNT(readers); i++)
		finish_task(readers[i]);
	expect_silence(channel);
}

static void read_until_interrupted(void *channel)
{
	struct rdma_cm_event *event;

	FAILS_WITH(rdma_get_cm_event(channel, &event), -1, EINTR);
}

CASE(wait_is_ended_by, "cancel signal")
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *id = new_id();

	(variant("cancel") ? cancel_task : interrupt_task)(
		start_blocked(read_until_interrupted, id->channel));
	OK(rdma_resolve_addr(id, NULL, address, WAIT_MS));
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

CASE(destroy_takes_unread_events_along)
{
	struct rdma_cm_id *id = id_with_an_event();
	struct rdma_event_channel *channel = id->channel;

	release(id);
	expect_silence(channel);
}

static void destroy(void *id)
{
	OK(rdma_destroy_id(id));
}

/* A request counts against its listener. */
CASE(destroy_waits_for_the_acknowledgement, "own request")
{
	struct rdma_cm_event *event;
	struct task *destroyer;
	struct rdma_cm_id *id;

	if (variant("own")) {
		id = id_with_an_event();
	} else {
		struct link link = routed_link();

		OK(rdma_connect(with_qp(link.caller), terms(0)));
		id = link.listener;
	}
	event = next_event(id->channel);
	if (variant("request"))
		own_id(event->id);
	disown(id);
	destroyer = start_blocked(destroy, id);
	OK(rdma_ack_cm_event(event));
	finish_task(destroyer);
}

CASE(migrate_takes_unread_events_along)
{
	struct rdma_event_channel *to = new_channel(), *from;
	struct rdma_cm_id *id = id_with_an_event(), *stays = new_id_on(from = id->channel);

	OK(rdma_resolve_addr(stays, NULL, own_address(), WAIT_MS));
	OK(rdma_migrate_id(id, to));
	CHECK(id->channel == to);
	await(stays, RDMA_CM_EVENT_ADDR_RESOLVED);
	expect_silence(from);
	await(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	release(stays);
	release(from);
	OK(rdma_resolve_route(id, WAIT_MS));
	await(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static struct rdma_event_channel *destination;

static void migrate(void *id)
{
	OK(rdma_migrate_id(id, destination));
}

CASE(migrate_waits_for_the_acknowledgement)
{
	struct rdma_cm_event *event;
	struct task *mover;

	destination = new_channel();
	event = next_event(id_with_an_event()->channel);
	mover = start_blocked(migrate, event->id);
	OK(rdma_ack_cm_event(event));
	finish_task(mover);
}

CASE(migrated_request_goes_on)
{
	struct rdma_event_channel *channel = new_channel();
	struct link link = requested_link();

	OK(rdma_migrate_id(link.callee, channel));
	accept_request(&link, terms(0));
	OK(rdma_disconnect(link.caller));
	await(link.callee, RDMA_CM_EVENT_DISCONNECTED);
	expect_silence(link.listener->channel);
}

CASE(migrate_to_synchronous_and_back)
{
	struct sockaddr *address = own_address();
	struct rdma_cm_id *id = new_id();
	struct rdma_event_channel *channel = id->channel;

	OK(rdma_migrate_id(id, NULL));
	FAILS_WITH(rdma_migrate_id(id, NULL), -1, EINVAL);
	OK(rdma_resolve_addr(id, NULL, address, WAIT_MS));
	CHECK(id->verbs && id->event && id->event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_migrate_id(id, channel));
	CHECK(!id->event);
	OK(rdma_resolve_route(id, WAIT_MS));
	await(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}
