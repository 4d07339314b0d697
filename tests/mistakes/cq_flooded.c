// Mistake: a burst of signalled writes overruns a CQ that is smaller than the send queue.
// Finds: cq-may-overrun
#include "common.h"

int main(int argc, char **argv)
{
	int done = 0;

	start(argc, argv);
	a.cqe = wrong ? 2 : 16 * DEPTH;
	connect_pair();
	NEED(!wrong || a.cq->cqe < DEPTH);
	struct card peer = card_of(&b);

	for (int i = 0; i < DEPTH && post_rdma(&a, IBV_WR_RDMA_WRITE, piece(a.mr, 0, 64), peer); i++)
		;
	pause_ms(300);
	while (done < DEPTH && completes(&a, "a write"))
		done++;
	note(NULL, "%d of %d writes completed", done, DEPTH);
	return finish();
}
