// Mistake: a write ends one byte past the peer's region.
// Finds: remote-outside-region
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct card peer = card_of(&b);

	peer.buffer += BUFFER - 64;
	write_to(peer, wrong ? 65 : 64);
	return finish();
}
