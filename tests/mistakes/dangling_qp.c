// Mistake: a send is posted to a QP that has been destroyed.
// Finds: use-after-destroy
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	if (wrong)
		succeeds(ibv_destroy_qp(a.qp), "ibv_destroy_qp");
	transfer(piece(a.mr, 0, 64), piece(b.mr, 0, 64));
	if (wrong)
		a.qp = NULL;
	return finish();
}
