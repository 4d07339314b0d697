// Mistake: messages arrive faster than a small CQ is polled.
// Finds: cq-overrun
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	b.cqe = wrong ? 2 : 16 * DEPTH;
	connect_pair();
	for (int i = 0; i < DEPTH; i++)
		post_receive(&b, piece(b.mr, i * 64, 64));
	for (int i = 0; i < DEPTH; i++)
		post_send(&a, piece(a.mr, 0, 64));
	pause_ms(300);
	for (int i = 0; i < DEPTH && completes(&b, "a receive"); i++)
		;
	for (int i = 0; i < DEPTH && !wrong; i++)
		completes(&a, "a send");
	return finish();
}
