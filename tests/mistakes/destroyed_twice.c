// Mistake: a region is deregistered twice.
// Finds: use-after-destroy
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	succeeds(ibv_dereg_mr(a.mr), "ibv_dereg_mr");
	if (!wrong)
		a.mr = NULL;
	return finish();
}
