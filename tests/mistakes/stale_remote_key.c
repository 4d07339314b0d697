// Mistake: the peer has registered its buffer anew, and a write still uses the old rkey.
// Finds: stale-rkey
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct card remembered = card_of(&b);

	succeeds(ibv_dereg_mr(b.mr), "ibv_dereg_mr");
	b.mr = region(b.pd, b.buffer, BUFFER, EVERYTHING);
	write_to(wrong ? remembered : card_of(&b), 64);
	return finish();
}
