/* The QP, CQs and SRQ that an id carries, and the options that shape its QP. */
#include "fixture/cm.h"
#include "fixture/random.h"
#include "fixture/task.h"

#include <malloc.h>
#include <sched.h>

CASE(library_makes_the_cqs)
{
	struct rdma_cm_id *id = routed_link().caller;
	struct ibv_qp_init_attr *init = qp_for(id);

	OK(rdma_create_qp(id, NULL, init));
	CHECK(id->qp->pd == id->pd && id->send_cq != id->recv_cq);
	CHECK(id->qp->send_cq == id->send_cq && id->send_cq->channel == id->send_cq_channel);
	CHECK(id->qp->recv_cq == id->recv_cq && id->recv_cq->channel == id->recv_cq_channel);
	CHECK(id->send_cq->cq_context == id && id->recv_cq->cq_context == id);
	CHECK(id->recv_cq_channel && id->recv_cq->cqe >= 16 && init->cap.max_send_wr >= 16);
	FAILS_WITH(rdma_create_qp(id, NULL, qp_for(id)), -1, EINVAL);
	rdma_destroy_qp(id);
	CHECK(!id->qp && !id->send_cq && !id->recv_cq && !id->send_cq_channel && !id->recv_cq_channel);
	with_qp(id);
}

/* The CQ and the PD are destroyed, successfully, as the case ends. */
CASE(callers_cq_and_pd_stay_the_callers, "plain extended")
{
	struct link link = routed_link();
	struct rdma_cm_id *id = link.caller;
	struct ibv_pd *pd = OWN(ibv_alloc_pd(id->verbs));
	struct ibv_cq *cq = OWN(ibv_create_cq(id->verbs, 4, NULL, NULL, 0));
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, cq);
	struct ibv_qp_init_attr_ex extended = {
		.qp_context = &link, .send_cq = cq, .recv_cq = cq, .cap = init.cap,
		.qp_type = IBV_QPT_RC, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};

	init.qp_context = &link;
	FAILS_WITH(rdma_create_qp(id, new_pd(), &init), -1, EINVAL);	/* of another context */
	OK(variant("plain") ? rdma_create_qp(id, pd, &init) : rdma_create_qp_ex(id, &extended));
	CHECK(id->pd == pd && id->qp->pd == pd && id->qp->qp_context == &link);
	CHECK(id->qp->send_cq == cq && !id->send_cq && !id->recv_cq_channel);
	send_request(&link, terms(0));
	accept_request(&link, terms(0));
	check_delivery(id->qp, link.callee->qp);
	rdma_destroy_qp(id);
}

CASE(refused_qp_leaves_nothing)
{
	struct rdma_cm_id *id = routed_link().caller;
	struct ibv_qp_init_attr *init = qp_for(id);

	init->cap.max_send_sge = dut()->attr.max_sge + 1;
	FAILS_WITH(rdma_create_qp(id, NULL, init), -1, EINVAL);
	CHECK(!id->qp && !id->send_cq && !id->recv_cq && !id->send_cq_channel && !id->recv_cq_channel);
	with_qp(id);
}

CASE(shared_receive_queue, "plain extended")
{
	struct link link = routed_link();
	struct rdma_cm_id *id = link.caller;
	struct ibv_srq_init_attr init = { &link, { .max_wr = 4, .max_sge = 1 } };
	struct ibv_srq_init_attr_ex extended = { .srq_context = &link, .attr = init.attr };
	int result;

	FAILS_WITH(rdma_create_srq_ex(id, &extended), -1, EINVAL);
	extended.comp_mask = IBV_SRQ_INIT_ATTR_TYPE;
	result = variant("plain") ? rdma_create_srq(id, NULL, &init) : rdma_create_srq_ex(id, &extended);
	NEED(!result || errno != EOPNOTSUPP, "rdma_create_srq: EOPNOTSUPP");
	OK(result);
	CHECK(id->srq->pd == id->pd && id->srq->srq_context == &link);
	CHECK(with_qp(id)->qp->srq == id->srq);
	send_request(&link, terms(0));
	CHECK(link.request->param.conn.srq || is_iwarp());
	accept_request(&link, terms(0));
	check_delivery(link.callee->qp, id->qp);
	rdma_destroy_qp(id);
	rdma_destroy_srq(id);
	CHECK(!id->srq);
}

static int set_byte(struct rdma_cm_id *id, int option, uint8_t value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof(value));
}

CASE(options_reach_the_qp)
{
	struct link link = { .listener = listening_id(reachable_address()), .caller = new_id() };

	need_ib_transport();
	OK(set_byte(link.caller, RDMA_OPTION_ID_TOS, 0x68));
	OK(set_byte(link.caller, RDMA_OPTION_ID_ACK_TIMEOUT, 15));
	resolve(link.caller, rdma_get_local_addr(link.listener));
	with_qp(link.caller);
	send_request(&link, terms(0));
	OK(set_byte(link.callee, RDMA_OPTION_ID_ACK_TIMEOUT, 20));
	accept_request(&link, terms(0));
	CHECK_EQ(attributes_of(link.caller->qp).timeout, 15);
	CHECK_EQ(attributes_of(link.callee->qp).timeout, 20);
	if (is_roce())
		CHECK_EQ(attributes_of(link.caller->qp).ah_attr.grh.traffic_class, 0x68);
}

CASE(bad_options)
{
	struct rdma_cm_id *id = listening_id(own_address());
	int value = 1;

	FAILS_WITH(set_flag(id, RDMA_OPTION_ID_TOS, 1), -1, EINVAL);
	FAILS_WITH(set_byte(new_id(), RDMA_OPTION_ID_REUSEADDR, 1), -1, EINVAL);
	FAILS_WITH(set_flag(id, RDMA_OPTION_ID_REUSEADDR, 1), -1, EINVAL);
	FAILS_WITH(set_flag(id, RDMA_OPTION_ID_AFONLY, 1), -1, EINVAL);
	FAILS_WITH(set_flag(id, 99, 1), -1, ENOSYS);
	FAILS_WITH(rdma_set_option(id, 99, 0, &value, sizeof(value)), -1, ENOSYS);
}

static pthread_barrier_t starting_line;

static void take_the_answer(void *argument)
{
	struct rdma_cm_id *id = argument;
	struct rdma_cm_event *event;

	pthread_barrier_wait(&starting_line);
	OK(rdma_get_cm_event(id->channel, &event));
	CHECK(event->id == id);
	CHECK(variant("reject") ? event->event == RDMA_CM_EVENT_REJECTED :
				  event->event == RDMA_CM_EVENT_ESTABLISHED ||
					  event->event == RDMA_CM_EVENT_CONNECT_RESPONSE ||
					  event->event == RDMA_CM_EVENT_CONNECT_ERROR);
	OK(rdma_ack_cm_event(event));
}

/*
 * Reading an answer moves the id's QP, while another thread destroys it. A freed QP that is touched
 * shows under Valgrind, and as a crash where the allocator has overwritten it.
 */
CASE(destroyed_while_its_event_is_read, "accept reject")
{
	struct rdma_cm_id *listener = listening_id(reachable_address());

	need_ib_transport();
	mallopt(M_PERTURB, 0xa5);
	OK(pthread_barrier_init(&starting_line, NULL, 2));
	for (int round = 0; round < 40; round++) {
		struct link link = { listener, with_qp(routed_id(rdma_get_local_addr(listener))), 0, 0 };
		struct rdma_event_channel *channel = link.caller->channel;
		struct task *reader;

		send_request(&link, terms(0));
		OK(variant("reject") ? rdma_reject(link.callee, NULL, 0) :
				       rdma_accept(with_qp(link.callee), terms(0)));
		CHECK(readable_within(channel->fd, WAIT_MS));
		reader = start_task(take_the_answer, link.caller);
		pthread_barrier_wait(&starting_line);
		for (int turns = random_below(1 << round % 10); turns--;)
			sched_yield();
		rdma_destroy_qp(link.caller);
		finish_task(reader);
		CHECK(!link.caller->qp);
		release(link.callee);
		release(link.caller);
		release(channel);
	}
}
