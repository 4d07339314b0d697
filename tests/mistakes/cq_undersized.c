// Mistake: more signalled requests are outstanding than the CQ has entries. Only their pace prevents an overrun.
// Finds: cq-may-overrun
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	b.cqe = wrong ? 2 : 16 * DEPTH;
	connect_pair();
	NEED(!wrong || b.cq->cqe < DEPTH);
	for (int i = 0; i < DEPTH; i++)
		post_receive(&b, piece(b.mr, i * 64, 64));
	for (int i = 0; i < DEPTH && !verdict; i++)
		if (post_send(&a, piece(a.mr, 0, 64)) && completes(&a, "a send"))
			completes(&b, "a receive");
	return finish();
}
