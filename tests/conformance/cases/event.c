/* Async events carry the right type and element. */
#include "fixture/fakehca.h"
#include "fixture/work.h"

#include <pthread.h>

static void expect_on(enum ibv_event_type type, const void *object)
{
	struct ibv_async_event event = expect_event(type);

	CHECK((void *)event.element.qp == object);
	ibv_ack_async_event(&event);
}

static void expect_on_port(enum ibv_event_type type, int port)
{
	struct ibv_async_event event = expect_event(type);

	CHECK_EQ(event.element.port_num, port);
	ibv_ack_async_event(&event);
}

static void raise_on(enum ibv_event_type type, const void *object, uint32_t handle)
{
	doing("%s", ibv_event_type_str(type));
	fakehca("event %d 1 %u", type, handle);
	expect_on(type, object);
}

CASE(none_at_first)
{
	expect_no_event();
	CHECK(!readable_within(context()->async_fd, 0));
}

CASE(every_object_event, "ioctl noioctl")
{
	need_fakehca();
	for (int twice = 0; twice < 2; twice++) {
		struct end *end = new_end((struct shape){});
		struct ibv_srq *srq = new_srq(end->pd, 1);

		raise_on(IBV_EVENT_CQ_ERR, end->recv_cq, end->recv_cq->handle);
		for (int type = IBV_EVENT_QP_FATAL; type <= IBV_EVENT_PATH_MIG_ERR; type++)
			raise_on(type, end->qp, end->qp->handle);
		raise_on(IBV_EVENT_QP_LAST_WQE_REACHED, end->qp, end->qp->handle);
		raise_on(IBV_EVENT_SRQ_ERR, srq, srq->handle);
		raise_on(IBV_EVENT_SRQ_LIMIT_REACHED, srq, srq->handle);
	}
	expect_no_event();
}

CASE(every_port_event, "ioctl noioctl")
{
	static const enum ibv_event_type types[] = {
		IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_LID_CHANGE, IBV_EVENT_PKEY_CHANGE,
		IBV_EVENT_SM_CHANGE, IBV_EVENT_CLIENT_REREGISTER, IBV_EVENT_GID_CHANGE,
	};

	need_fakehca();
	set_nonblocking(context()->async_fd);
	for (size_t i = 0; i < COUNT(types); i++)
		for (int port = 1; port <= 2; port++) {
			doing("%s", ibv_event_type_str(types[i]));
			fakehca("event %d 1 %d", types[i], port);
			expect_on_port(types[i], port);
		}
	fakehca("event %d 1", IBV_EVENT_DEVICE_FATAL);
	expect_on_port(IBV_EVENT_DEVICE_FATAL, 0);
	expect_no_event();
}

CASE(port_changes_show_in_queries)
{
	struct ibv_port_attr port;

	need_fakehca();
	context();
	fakehca_afterwards("state 2 4");
	fakehca_afterwards("lid 2 0x20 2");
	fakehca_afterwards("sm 2 1");
	fakehca("lid 2 0x48 3");
	expect_on_port(IBV_EVENT_LID_CHANGE, 2);
	fakehca("sm 2 9");
	expect_on_port(IBV_EVENT_SM_CHANGE, 2);
	fakehca("state 2 1");
	expect_on_port(IBV_EVENT_PORT_ERR, 2);
	OK(ibv_query_port(context(), 2, &port));
	CHECK(port.lid == 0x48 && port.lmc == 3 && port.sm_lid == 9 && port.state == IBV_PORT_DOWN);
}

static void *raise_later(void *unused)
{
	sleep_ms(QUIET_MS);
	fakehca("event %d 1 2", IBV_EVENT_SM_CHANGE);
	return unused;
}

CASE(blocks_until_there_is_one)
{
	struct ibv_async_event event;
	pthread_t thread;

	need_fakehca();
	context();
	OK(pthread_create(&thread, NULL, raise_later, NULL));
	OK(ibv_get_async_event(context(), &event));
	CHECK(event.event_type == IBV_EVENT_SM_CHANGE && event.element.port_num == 2);
	ibv_ack_async_event(&event);
	OK(pthread_join(thread, NULL));
}

/* The rest are raised by the device's own work. */

CASE(send_queue_drained)
{
	struct end *a = connected_pair((struct shape){});

	need_ib_transport();
	a->attr.en_sqd_async_notify = 1;
	OK_OR_SKIP(try_move_to(a, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	expect_on(IBV_EVENT_SQ_DRAINED, a->qp);
	OK(try_move_to(a, IBV_QPS_RTS, IBV_QP_STATE));
	move(a, IBV_WR_SEND, 0, 0, 100);
}

CASE(srq_limit, "srq")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 8);
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);
	struct ibv_srq_attr attr = { .srq_limit = 4 };

	for (int i = 0; i < 8; i++)
		post_receive(b, recv);
	OK(ibv_modify_srq(b->srq, &attr, IBV_SRQ_LIMIT));
	for (int left = 7; left >= 0; left--) {
		doing("%d left", left);
		transfer_posted(a, wr, recv);
		if (left == 3)
			expect_on(IBV_EVENT_SRQ_LIMIT_REACHED, b->srq);
		expect_no_event();
	}
}

CASE(last_wqe_reached, "srq")
{
	struct end *a = connected_pair((struct shape){});

	need_ib_transport();
	move_to(a, IBV_QPS_ERR);
	expect_on(IBV_EVENT_QP_LAST_WQE_REACHED, a->qp);
}

CASE(cq_overrun)
{
	struct end *a = new_pair((struct shape){ .depth = 64 });
	struct ibv_cq *cq = new_cq(1, NULL);
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, cq);

	need_ib_transport();
	init.cap.max_send_wr = cq->cqe + 2;
	a->qp = OWN(ibv_create_qp(a->pd, &init));
	a->peer->attr.dest_qp_num = a->qp->qp_num;
	connect_pair(a);
	for (uint32_t i = 0; i < (uint32_t)cq->cqe + 2; i++)
		post(a, request(a, IBV_WR_RDMA_WRITE, 0, 0, 0));
	expect_on(IBV_EVENT_CQ_ERR, cq);
}

CASE(access_violation)
{
	struct end *a = connected_pair((struct shape){});

	need_ib_transport();
	expect_failure(a, request(a, IBV_WR_RDMA_WRITE, 0, a->size, 1), IBV_WC_REM_ACCESS_ERR);
	expect_on(IBV_EVENT_QP_ACCESS_ERR, a->peer->qp);
}
