// Mistake: a read is posted on a QP whose max_rd_atomic is 0.
// Finds: no-read-resources
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	a.attr.max_rd_atomic = wrong ? 0 : 1;
	// Harmless, as b reads nothing.
	a.attr.max_dest_rd_atomic = b.attr.max_rd_atomic = 0;
	bring_up_pair();
	if (post_rdma(&a, IBV_WR_RDMA_READ, piece(a.mr, 0, 64), card_of(&b)) && completes(&a, "the read"))
		holds(a.buffer, 64, 'b');
	return finish();
}
