// Mistake: a write goes to a QP whose qp_access_flags lack IBV_ACCESS_REMOTE_WRITE, though the region has it.
// Finds: missing-qp-access
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	// Only the target's flags count.
	a.attr.qp_access_flags = 0;
	b.attr.qp_access_flags = wrong ? 0 : IBV_ACCESS_REMOTE_WRITE;
	bring_up_pair();
	write_to(card_of(&b), 64);
	return finish();
}
