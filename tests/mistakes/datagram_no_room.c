// Mistake: a UD receive has room for the payload, but not for the 40 bytes of GRH in front.
// Finds: no-room-for-grh
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	a.type = b.type = IBV_QPT_UD;
	connect_pair();
	transfer(piece(a.mr, 0, 256), piece(b.mr, 0, wrong ? 256 : GRH + 256));
	return finish();
}
