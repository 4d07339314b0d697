// Mistake: a QP may have more reads outstanding than its peer has room for.
// Finds: read-depth-mismatch
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	a.attr.max_rd_atomic = 4;
	b.attr.max_dest_rd_atomic = wrong ? 1 : 8;
	bring_up_pair();
	if (post_rdma(&a, IBV_WR_RDMA_READ, piece(a.mr, 0, 64), card_of(&b)))
		completes(&a, "the read");
	return finish();
}
