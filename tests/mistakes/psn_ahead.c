// Mistake: the sender starts at a later PSN than the receiver expects.
// Finds: psn-mismatch
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	if (wrong)
		b.attr.rq_psn = 0;
	bring_up_pair();
	transfer(piece(a.mr, 0, 64), piece(b.mr, 0, 64));
	return finish();
}
