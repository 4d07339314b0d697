/* A device that goes away under an open context. */
#include "fixture/fakehca.h"
#include "fixture/work.h"
#include "harness/sandbox.h"

#include <pthread.h>

static void expect_fatal(void)
{
	struct ibv_async_event event = expect_event(IBV_EVENT_DEVICE_FATAL);

	ibv_ack_async_event(&event);
	set_nonblocking(context()->async_fd);
	CHECK_EQ(ibv_get_async_event(context(), &event), -1);
}

/* Every object is destroyed, successfully, as the case ends. */
CASE(calls_fail_and_all_is_freed, "ioctl noioctl")
{
	struct ibv_device_attr attr;
	struct ibv_port_attr port;
	struct ibv_send_wr *bad;
	struct ibv_cq *cq;
	void *cq_context;
	struct end *end;
	struct ibv_wc wc;

	need_removable_fakehca();
	end = new_end((struct shape){ .channel = true });
	bring_up_to(end, IBV_QPS_RTS);
	new_srq(end->pd, 1);
	OWN(ibv_create_ah(end->pd, &end->attr.ah_attr));
	unload_fakehca();
	expect_fatal();
	FAILS_WITH(ibv_get_cq_event(end->channel, &cq, &cq_context), -1, EIO);
	FAILS_WITH(ibv_alloc_pd(context()), NULL, EIO);
	FAILS_WITH(ibv_create_cq(context(), 1, NULL, NULL, 0), NULL, EIO);
	FAILS_WITH(ibv_reg_mr(end->pd, end->buffer, 1, 0), NULL, EIO);
	CHECK_EQ(ibv_query_device(context(), &attr), EIO);
	CHECK_EQ(ibv_query_port(context(), 1, &port), EIO);
	CHECK_EQ(try_move_to(end, IBV_QPS_ERR, IBV_QP_STATE), EIO);
	CHECK_EQ(try_post(end, request(end, IBV_WR_SEND, 0, 0, 1), &bad), EIO);
	CHECK(ibv_poll_cq(end->send_cq, 1, &wc) < 0);
}

/* Older kernels answer even a destroy with EIO once the device is gone. */
CASE(destroy_meets_eio, "allowed unset zero")
{
	static struct ibv_pd *volatile pd;	/* stays reachable, for a leak checker */

	OK(variant("unset") ? unsetenv("RDMAV_ALLOW_DISASSOC_DESTROY") :
			      setenv("RDMAV_ALLOW_DISASSOC_DESTROY", variant("zero") ? "0" : "1", 1));
	need_kernel_device();
	disown(pd = new_pd());
	refuse_rdma_ioctls(EIO);
	CHECK_EQ(ibv_dealloc_pd(pd), variant("allowed") ? 0 : EIO);
}

static void *unload_later(void *unused)
{
	sleep_ms(QUIET_MS);
	unload_fakehca();
	return unused;
}

CASE(wakes_a_blocked_reader)
{
	struct ibv_async_event event;
	pthread_t thread;

	need_removable_fakehca();
	context();
	OK(pthread_create(&thread, NULL, unload_later, NULL));
	OK(ibv_get_async_event(context(), &event));
	CHECK_EQ(event.event_type, IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);
	OK(pthread_join(thread, NULL));
}

CASE(list_follows)
{
	struct ibv_device *old;

	need_removable_fakehca();
	old = find_device(options.device);
	unload_fakehca();
	CHECK(!is_listed(old->name));
	CHECK(!ibv_open_device(old));
	load_fakehca();
	OWN(ibv_alloc_pd(OWN(ibv_open_device(find_device(old->name)))));
}
