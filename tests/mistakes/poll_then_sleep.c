// Mistake: a completion comes between an empty poll and the arming, and the program sleeps without polling again.
// Finds: cq-not-empty
#include "common.h"

static void send_one(void)
{
	post_send(&a, piece(a.mr, 0, 64));
}

int main(int argc, char **argv)
{
	struct ibv_wc wc;
	struct ibv_cq *cq;
	void *unused;

	start(argc, argv);
	b.events = true;
	connect_pair();
	post_receive(&b, piece(b.mr, 0, 64));
	post_receive(&b, piece(b.mr, 64, 64));
	NEED(!ibv_poll_cq(b.cq, 1, &wc));

	send_one();
	NEED(completes(&a, "the send"));
	pause_ms(100);

	NEED(!ibv_req_notify_cq(b.cq, 0));
	if (wrong || !ibv_poll_cq(b.cq, 1, &wc)) {
		plan_rescue(send_one);
		NEED(!ibv_get_cq_event(b.channel, &cq, &unused));
		end_rescue("ibv_get_cq_event");
		ibv_ack_cq_events(cq, 1);
		completes(&b, "the receive");
	}
	return finish();
}
