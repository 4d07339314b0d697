// Mistake: a CQ is destroyed while one of its events has not been acknowledged.
// Finds: unacknowledged-events
#include "common.h"

static void acknowledge(void)
{
	ibv_ack_cq_events(b.cq, 1);
}

int main(int argc, char **argv)
{
	struct ibv_cq *cq;
	void *unused;

	start(argc, argv);
	b.events = true;
	connect_pair();
	NEED(!ibv_req_notify_cq(b.cq, 0));
	post_receive(&b, piece(b.mr, 0, 64));
	post_send(&a, piece(a.mr, 0, 64));
	NEED(!ibv_get_cq_event(b.channel, &cq, &unused));
	NEED(completes(&a, "the send") && completes(&b, "the receive"));
	destroy_qp(&b);

	// Acknowledging late, just before the destroy, is allowed.
	if (!wrong)
		acknowledge();
	plan_rescue(acknowledge);
	succeeds(ibv_destroy_cq(b.cq), "ibv_destroy_cq");
	end_rescue("ibv_destroy_cq");
	b.cq = NULL;
	return finish();
}
