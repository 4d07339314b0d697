// Mistake: the peer has made a new QP, and this end connects to the number of the old one.
// Finds: qpn-mismatch
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	struct ibv_qp *replacement = make_qp(&b);

	destroy_qp(&b);
	b.qp = replacement;
	if (!wrong)
		aim(&a, card_of(&b));
	bring_up_pair();
	transfer(piece(a.mr, 0, 64), piece(b.mr, 0, 64));
	return finish();
}
