// Mistake: memory goes back to free(), which unmaps it, while it is registered, and is then sent.
// Finds: region-unmapped
#include "common.h"

// So large that malloc maps it by itself.
enum { SIZE = 1 << 20 };

int main(int argc, char **argv)
{
	uint8_t *memory;

	start(argc, argv);
	connect_pair();
	NEED(memory = malloc(SIZE));
	memset(memory, 'a', SIZE);
	struct ibv_mr *mr = region(a.pd, memory, 64 << 10, 0);

	if (wrong)
		free(memory);
	transfer(piece(mr, 4096, 1024), piece(b.mr, 0, 1024));
	succeeds(ibv_dereg_mr(mr), "ibv_dereg_mr");
	if (!wrong)
		free(memory);
	return finish();
}
