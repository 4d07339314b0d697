// Mistake: a send is posted while the QP is in RTR, before it is taken to RTS.
// Finds: wrong-state
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	bring_up(&b, IBV_QPS_RTS);
	post_receive(&b, piece(b.mr, 0, 64));
	bring_up(&a, wrong ? IBV_QPS_RTR : IBV_QPS_RTS);
	bool posted = post_send(&a, piece(a.mr, 0, 64));

	bring_up(&a, IBV_QPS_RTS);
	if (posted && completes(&a, "the send") && completes(&b, "the receive"))
		holds(b.buffer, 64, 'a');
	return finish();
}
