// Mistake: a region is deregistered while a receive into it is posted.
// Finds: deregistered-in-flight
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	post_receive(&b, piece(b.mr, 0, 64));
	if (!wrong)
		destroy_qp(&b);
	succeeds(ibv_dereg_mr(b.mr), "ibv_dereg_mr");
	b.mr = NULL;
	return finish();
}
