// Mistake: the peer has made a new UD QP, and a datagram goes to the number of the old one.
// Finds: datagram-dropped
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	a.type = b.type = IBV_QPT_UD;
	connect_pair();
	struct ibv_qp *replacement = make_qp(&b);

	destroy_qp(&b);
	b.qp = replacement;
	b.attr.qp_state = IBV_QPS_RESET;
	bring_up(&b, IBV_QPS_RTS);
	if (!wrong)
		aim(&a, card_of(&b));
	post_receive(&b, piece(b.mr, 0, GRH + 64));
	if (post_send(&a, piece(a.mr, 0, 64)) && completes(&a, "the send") && !wrong)
		completes(&b, "the receive");
	return finish();
}
