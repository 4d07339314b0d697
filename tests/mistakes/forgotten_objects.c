// Mistake: one end is never closed.
// Finds: leak
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	transfer(piece(a.mr, 0, 64), piece(b.mr, 0, 64));
	if (wrong)
		b.context = NULL;
	return finish();
}
