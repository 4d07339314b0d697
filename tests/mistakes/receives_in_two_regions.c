// Mistake: two receives share some bytes, through two registrations of them.
// Finds: receives-overlap
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_mr *again = region(b.pd, b.buffer, BUFFER, EVERYTHING);

	post_receive(&b, piece(b.mr, 0, 64));
	post_receive(&b, piece(again, wrong ? 63 : 64, 64));
	destroy_qp(&b);
	succeeds(ibv_dereg_mr(again), "ibv_dereg_mr");
	return finish();
}
