// Mistake: the SGE of a send ends one byte past its region.
// Finds: sge-outside-region
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_mr *mr = region(a.pd, a.buffer, 1000, 0);

	transfer(piece(mr, 900, wrong ? 101 : 100), piece(b.mr, 0, 1024));
	succeeds(ibv_dereg_mr(mr), "ibv_dereg_mr");
	return finish();
}
