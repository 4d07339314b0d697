// Mistake: the buffer is registered anew, and a send still uses the old lkey.
// Finds: stale-lkey
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_sge remembered = piece(a.mr, 0, 64);
	struct ibv_mr *old = a.mr;

	a.mr = region(a.pd, a.buffer, BUFFER, EVERYTHING);
	succeeds(ibv_dereg_mr(old), "ibv_dereg_mr");
	transfer(wrong ? remembered : piece(a.mr, 0, 64), piece(b.mr, 0, 64));
	return finish();
}
