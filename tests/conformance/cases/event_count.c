/* Destroying an object waits for exactly the events that were read, and drops the others. */
#include "fixture/target.h"

enum { RAISED = 5, READ = 3, ROUNDS = 10000 };

static void read_some(struct target *target, struct taken_event events[READ])
{
	create_target(target);
	raise_events(target, RAISED);
	for (int i = 0; i < READ; i++)
		CHECK(take_event(&events[i]) && events[i].target == target);
}

static void destroy_and_acknowledge(struct target *target, struct taken_event events[READ])
{
	start_destroying(target);
	for (int i = 0; i < READ; i++) {
		sleep_ms(2 * QUIET_MS);
		if (target->destroyed)
			FAIL("destroyed after %d of %d acknowledgements", i, READ);
		acknowledge(&events[i]);
	}
	finish_destroying(target);
}

/* A bystander's events, queued around the target's, are not dropped with them. */
CASE(five_raised_three_read, TARGET_KINDS, "ioctl noioctl")
{
	struct taken_event events[READ], next;
	struct target target = {}, bystander = {};

	need_fakehca();
	read_some(&target, events);
	create_target(&bystander);
	raise_events(&bystander, 1);
	destroy_and_acknowledge(&target, events);
	CHECK(take_event(&next) && next.target == &bystander);
	acknowledge(&next);
	FAILS_WITH(take_event(&next), false, EAGAIN);
	destroy_target(&bystander);
}

CASE(none_read, TARGET_KINDS)
{
	struct target target = {};
	struct taken_event next;

	need_fakehca();
	create_target(&target);
	raise_events(&target, RAISED);
	destroy_target(&target);
	FAILS_WITH(take_event(&next), false, EAGAIN);
}

CASE(acknowledged_in_one_call, "comp")
{
	struct taken_event events[READ];
	struct target target = {};

	need_fakehca();
	read_some(&target, events);
	ibv_ack_cq_events(target.object, READ);
	destroy_target(&target);
}

/* The two kinds of event on one CQ are counted apart. */
CASE(both_kinds_on_one_cq, "comp")
{
	struct taken_event events[READ];
	struct ibv_async_event error;
	struct target target = {};

	need_fakehca();
	read_some(&target, events);
	fakehca("event %d 2 %u", IBV_EVENT_CQ_ERR, target.handle);
	error = expect_event(IBV_EVENT_CQ_ERR);
	ibv_ack_cq_events(target.object, READ);
	start_destroying(&target);
	sleep_ms(2 * QUIET_MS);
	CHECK(!target.destroyed);
	ibv_ack_async_event(&error);
	finish_destroying(&target);
	expect_no_event();
}

/* The device is gone, and three events are still held. */
CASE(through_removal, TARGET_KINDS, "ioctl noioctl")
{
	struct taken_event events[READ], next;
	struct target target = {};

	need_removable_fakehca();
	read_some(&target, events);
	unload_fakehca();
	destroy_and_acknowledge(&target, events);
	next.async = expect_event(IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&next.async);
	CHECK(!take_event(&next));
}

static _Atomic bool racing = true;

static void *reader(void *unused)
{
	struct taken_event event;

	while (racing) {
		if (take_event(&event))
			acknowledge(&event);
		else if (errno == EAGAIN)
			readable_within(event_descriptor(), 10);
		else
			FAIL("reading an event: %m");
	}
	return unused;
}

/* take_event() fails on an event whose object is gone, and a miscount hangs the destroy. */
CASE(race, TARGET_KINDS)
{
	struct target *targets = scratch(ROUNDS * sizeof(*targets));
	int read = 0;
	pthread_t thread;

	need_fakehca();
	event_descriptor();
	OK(pthread_create(&thread, NULL, reader, NULL));
	for (int round = 0; round < ROUNDS; round++) {
		struct target *target = &targets[round];

		create_target(target);
		raise_events(target, RAISED);
		if (round % 100 == 0)	/* so that a starved reader still takes part */
			EVENTUALLY(target->taken);
		destroy_target(target);
		read += target->taken;
	}
	racing = false;
	OK(pthread_join(thread, NULL));
	for (int round = 0; round < ROUNDS; round++)
		read -= targets[round].taken;
	CHECK_EQ(read, 0);
}
