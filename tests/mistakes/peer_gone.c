// Mistake: the peer destroys its QP before a write.
// Finds: retries-exceeded
// Only on: shm0 mlx5_0
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	a.attr.timeout = 12;
	bring_up_pair();
	struct card peer = card_of(&b);

	if (wrong)
		destroy_qp(&b);
	write_to(peer, 64);
	return finish();
}
