// Mistake: registered memory is unmapped, new memory gets its address, and the old region is used for that.
// Finds: region-unmapped
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	if (!wrong)
		succeeds(ibv_dereg_mr(b.mr), "ibv_dereg_mr");
	NEED(!munmap(b.buffer, BUFFER));
	map(b.buffer, BUFFER);
	if (!wrong)
		b.mr = region(b.pd, b.buffer, BUFFER, EVERYTHING);
	write_to(card_of(&b), 4096);
	return finish();
}
