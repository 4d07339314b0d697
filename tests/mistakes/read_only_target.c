// Mistake: a read goes into a region that lacks IBV_ACCESS_LOCAL_WRITE.
// Finds: missing-local-write
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_mr *mr = region(a.pd, a.buffer, 64, wrong ? 0 : IBV_ACCESS_LOCAL_WRITE);

	if (post_rdma(&a, IBV_WR_RDMA_READ, piece(mr, 0, 64), card_of(&b)))
		completes(&a, "the read");
	succeeds(ibv_dereg_mr(mr), "ibv_dereg_mr");
	return finish();
}
