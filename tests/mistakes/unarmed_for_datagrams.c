// Mistake: the program sleeps for a datagram on a CQ that it has not armed.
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
	a.type = b.type = IBV_QPT_UD;
	b.events = true;
	connect_pair();
	struct ibv_cq *cq;
	void *unused;

	post_receive(&b, piece(b.mr, 0, GRH + 64));
	if (!wrong)
		wake();
	plan_rescue(wake);
	NEED(!ibv_get_cq_event(b.channel, &cq, &unused));
	end_rescue("ibv_get_cq_event");
	ibv_ack_cq_events(cq, 1);
	NEED(completes(&a, "the send") && completes(&b, "the receive"));
	return finish();
}
