// Mistake: a message of 300 bytes meets a receive of 200.
// Finds: receive-too-small
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	transfer(piece(a.mr, 0, 300), piece(b.mr, 0, wrong ? 200 : 300));
	return finish();
}
