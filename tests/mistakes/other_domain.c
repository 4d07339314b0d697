// Mistake: a send uses a region of another PD than its QP's.
// Finds: wrong-pd
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_pd *other = ibv_alloc_pd(a.context);
	struct ibv_mr *mr = region(wrong ? other : a.pd, a.buffer, 64, 0);

	transfer(piece(mr, 0, 64), piece(b.mr, 0, 64));
	succeeds(ibv_dereg_mr(mr) || ibv_dealloc_pd(other), "freeing the region");
	return finish();
}
