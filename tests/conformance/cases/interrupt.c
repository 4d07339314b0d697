/* Signals and pthread_cancel treat a wait for an event as they treat read(). */
#include "fixture/work.h"

#include <pthread.h>
#include <signal.h>

#define WAITS "channel async"

static struct end *end;
static _Atomic bool cleaned_up, returned;
static _Atomic int signals;

static void note_cleanup(void *unused)
{
	(void)unused;
	cleaned_up = true;
}

/* Returns errno, or 0 for an event. */
static void *wait_for_an_event(void *unused)
{
	struct ibv_async_event event;
	static _Atomic intptr_t error;

	pthread_cleanup_push(note_cleanup, NULL);
	if (variant("async") ? ibv_get_async_event(context(), &event) :
			       ibv_get_cq_event(end->channel, &event.element.cq, &unused))
		error = errno;
	returned = true;
	pthread_cleanup_pop(false);
	return (void *)error;
}

static pthread_t start_waiting(void)
{
	pthread_t thread;

	end = new_end((struct shape){ .channel = true });
	OK(pthread_create(&thread, NULL, wait_for_an_event, NULL));
	sleep_ms(QUIET_MS);
	return thread;
}

static void *join(pthread_t thread)
{
	void *result;

	OK(pthread_join(thread, &result));
	return result;
}

static void cancel(pthread_t thread)
{
	OK(pthread_cancel(thread));
	CHECK(join(thread) == PTHREAD_CANCELED && cleaned_up && !returned);
}

CASE(cancel_ends_the_waiter_alone, WAITS)
{
	cancel(start_waiting());
}

static void count_signal(int number)
{
	(void)number;
	signals++;
}

CASE(signal, WAITS, "restart plain")
{
	struct sigaction action = {
		.sa_handler = count_signal, .sa_flags = variant("restart") ? SA_RESTART : 0,
	};
	pthread_t thread;

	OK(sigaction(SIGUSR1, &action, NULL));
	thread = start_waiting();
	if (variant("plain")) {
		/* Repeated, as the thread may not have begun to wait. */
		EVENTUALLY(returned || (pthread_kill(thread, SIGUSR1), sleep_ms(5), false));
		CHECK_EQ((intptr_t)join(thread), EINTR);
		return;
	}
	for (int sent = 1; sent <= 5; sent++) {
		OK(pthread_kill(thread, SIGUSR1));
		EVENTUALLY(signals == sent || returned);
		sleep_ms(5);
	}
	cancel(thread);
}

static void *use_the_qp(void *unused)
{
	region(end, 0, 8, 0);
	move(end, IBV_WR_SEND, 0, 0, 100);
	returned = true;
	return unused;
}

static void *call_while_cancelled(void *wr)
{
	struct ibv_send_wr *bad;
	__be16 pkey;

	pthread_cancel(pthread_self());
	if (variant("post"))
		ibv_post_send(end->qp, wr, &bad);
	else if (variant("control"))
		ibv_dereg_mr(ibv_reg_mr(end->pd, end->buffer, 8, 0));
	else
		ibv_query_pkey(context(), options.port, 0, &pkey);
	pthread_testcancel();
	return NULL;
}

/* The thread may end in the call or after it. No lock stays held, and the process lives. */
CASE(pending_cancel, "post control sysfs")
{
	pthread_t thread;
	struct ibv_send_wr *wr;

	end = connected_pair((struct shape){});
	wr = request(end, IBV_WR_RDMA_WRITE, 0, 0, 0);
	wr->send_flags = 0;
	OK(pthread_create(&thread, NULL, call_while_cancelled, wr));
	CHECK(join(thread) == PTHREAD_CANCELED);
	OK(pthread_create(&thread, NULL, use_the_qp, NULL));
	EVENTUALLY(returned);
	join(thread);
}
