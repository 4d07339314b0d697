// Mistake: the SGE of a receive ends past its region, though the message that comes would fit.
// Finds: receive-outside-region
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_mr *mr = region(b.pd, b.buffer, 1000, IBV_ACCESS_LOCAL_WRITE);

	transfer(piece(a.mr, 0, 64), piece(mr, 0, wrong ? 1024 : 1000));
	destroy_qp(&b);
	succeeds(ibv_dereg_mr(mr), "ibv_dereg_mr");
	return finish();
}
