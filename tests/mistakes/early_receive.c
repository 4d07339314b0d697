// Mistake: a receive is posted while the QP is in RESET. From INIT on it is allowed.
// Finds: wrong-state
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	bring_up(&b, wrong ? IBV_QPS_RESET : IBV_QPS_INIT);
	bool posted = post_receive(&b, piece(b.mr, 0, 64));

	bring_up_pair();
	if (posted && post_send(&a, piece(a.mr, 0, 64)) && completes(&a, "the send") && completes(&b, "the receive"))
		holds(b.buffer, 64, 'a');
	return finish();
}
