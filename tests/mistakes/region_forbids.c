// Mistake: a write goes to a region that was registered without IBV_ACCESS_REMOTE_WRITE.
// Finds: missing-remote-access
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	succeeds(ibv_dereg_mr(b.mr), "ibv_dereg_mr");
	b.mr = region(b.pd, b.buffer, BUFFER, IBV_ACCESS_LOCAL_WRITE | (wrong ? 0 : IBV_ACCESS_REMOTE_WRITE));
	write_to(card_of(&b), 64);
	return finish();
}
