// Mistake: the program sleeps on a CQ that it has not armed.
// Finds: cq-not-armed
#include "common.h"

static void wake(void)
{
	NEED(!ibv_req_notify_cq(b.cq, 0));
	post_send(&a, piece(a.mr, 0, 64));
}

int main(int argc, char **argv)
{
	start(argc, argv);
	b.events = true;
	// The end that is ready first has no peer to be compared with yet.
	open_pair();
	bring_up(&b, IBV_QPS_RTS);
	bring_up(&a, IBV_QPS_RTS);
	struct ibv_cq *cq;
	void *unused;

	for (int i = 0; i < 2; i++)
		post_receive(&b, piece(b.mr, i * 64, 64));
	if (wrong)
		NEED(post_send(&a, piece(a.mr, 0, 64)) && completes(&a, "the send"));
	else
		wake();
	plan_rescue(wake);
	NEED(!ibv_get_cq_event(b.channel, &cq, &unused));
	end_rescue("ibv_get_cq_event");
	ibv_ack_cq_events(cq, 1);
	NEED(completes(&a, "the send") && completes(&b, "the receive"));
	destroy_qp(&b);
	return finish();
}
