/* Every destructor. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define DESTRUCTOR(name, object) CASE(name) { CALL(object); }

DESTRUCTOR(ibv_cmd_dealloc_pd, AN(ibv_pd))
DESTRUCTOR(ibv_cmd_dereg_mr, AN(verbs_mr))
DESTRUCTOR(ibv_cmd_dealloc_mw, AN(ibv_mw))
DESTRUCTOR(ibv_cmd_free_dm, AN(verbs_dm))
DESTRUCTOR(ibv_cmd_close_xrcd, AN(verbs_xrcd))
DESTRUCTOR(ibv_cmd_destroy_ah, AN(ibv_ah))
DESTRUCTOR(ibv_cmd_destroy_flow, a_flow())
DESTRUCTOR(ibv_cmd_destroy_flow_action, AN(verbs_flow_action))
DESTRUCTOR(ibv_cmd_destroy_counters, AN(verbs_counters))
DESTRUCTOR(ibv_cmd_destroy_rwq_ind_table, AN(ibv_rwq_ind_table))
#if RELEASE >= 59
DESTRUCTOR(ibv_cmd_free_dmah, AN(verbs_dmah))
#endif
#if RELEASE >= 65
DESTRUCTOR(ibv_cmd_destroy_comp_cntr, AN(ibv_comp_cntr))
#endif

/* A method that the kernel lacks is asked for once. */
CASE(remembered_refusal)
{
	void *dealloc_pd = private_symbol("ibv_cmd_dealloc_pd");

	OBSERVE(AN_ERRNO, dealloc_pd, AN(ibv_pd));
	kernel.refusals = 0;
	OBSERVE(AN_ERRNO, dealloc_pd, AN(ibv_pd));
	printf("%d more refusals\n", kernel.refusals);
}

/* The events that the kernel has reported: for a CQ, completion events and then the others. */
static uint32_t reported[2];
/* One more event, which another thread acknowledges soon after the kernel has answered. */
static struct ibv_async_event late_event;
static pthread_t acknowledger;

static void *acknowledge_late(void *event)
{
	usleep(1000);
	ibv_ack_async_event(event);
	return NULL;
}

static void report_events(void *reply, size_t size)
{
	if (size == CORE(ex_destroy_wq_resp))
		((struct ib_uverbs_ex_destroy_wq_resp *)reply)->events_reported = reported[0];
	else
		memcpy(reply, reported, size);
	if (late_event.element.cq)
		REQUIRE(!pthread_create(&acknowledger, NULL, acknowledge_late, &late_event));
}

/* If the call waits for a late event, the count is seen to change during it. */
static void destroy_queue(void *queue, enum ibv_event_type type, uint32_t acknowledged,
			  pthread_mutex_t *mutex)
{
	bool late = !kernel.failures && one_in(8);

	late_event = (struct ibv_async_event){ .element.cq = late ? queue : NULL, .event_type = type };
	reported[type == IBV_EVENT_CQ_ERR] = acknowledged + late;
	kernel.shape_reply = report_events;
	/* What these hold afterwards depends on which thread came first. */
	if (late)
		disregard(mutex, sizeof(pthread_mutex_t) + sizeof(pthread_cond_t));
	CALL(queue);
	if (late)
		pthread_join(acknowledger, NULL);
}

CASE(ibv_cmd_destroy_cq)
{
	struct ibv_cq *cq = a_cq();

	reported[0] = cq->comp_events_completed;
	destroy_queue(cq, IBV_EVENT_CQ_ERR, cq->async_events_completed, &cq->mutex);
}

CASE(ibv_cmd_destroy_qp)
{
	struct ibv_qp *qp = a_qp();

	destroy_queue(qp, IBV_EVENT_QP_FATAL, qp->events_completed, &qp->mutex);
}

CASE(ibv_cmd_destroy_srq)
{
	struct ibv_srq *srq = a_srq();

	destroy_queue(srq, IBV_EVENT_SRQ_ERR, srq->events_completed, &srq->mutex);
}

CASE(ibv_cmd_destroy_wq)
{
	struct ibv_wq *wq = a_wq();

	destroy_queue(wq, IBV_EVENT_WQ_FATAL, wq->events_completed, &wq->mutex);
}
