// Mistake: a PD is allocated on a device that has been closed.
// Finds: use-after-destroy
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	struct ibv_context *context = a.context;

	if (wrong)
		close_end(&a);
	struct ibv_pd *pd = ibv_alloc_pd(context);

	succeeds(pd ? ibv_dealloc_pd(pd) : -1, "ibv_alloc_pd");
	return finish();
}
