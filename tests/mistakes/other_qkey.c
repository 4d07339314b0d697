// Mistake: a datagram carries another Q_Key than the QP that it goes to.
// Finds: qkey-mismatch
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	a.type = b.type = IBV_QPT_UD;
	open_pair();
	b.attr.qkey += wrong;
	bring_up_pair();
	post_receive(&b, piece(b.mr, 0, GRH + 64));
	if (post_send(&a, piece(a.mr, 0, 64)) && completes(&a, "the send") && !wrong)
		completes(&b, "the receive");
	return finish();
}
