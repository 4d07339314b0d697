// Mistake: an SGE has a key that no region has.
// Finds: unknown-lkey
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_sge from = piece(a.mr, 0, 64);

	from.lkey ^= wrong ? 0x7700 : 0;
	transfer(from, piece(b.mr, 0, 64));
	return finish();
}
