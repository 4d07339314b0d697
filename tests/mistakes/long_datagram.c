// Mistake: a datagram is longer than the port's MTU.
// Finds: datagram-too-long
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	a.type = b.type = IBV_QPT_UD;
	connect_pair();
	post_receive(&b, piece(b.mr, 0, 8192));
	if (post_send(&a, piece(a.mr, 0, (128 << a.attr.path_mtu) + wrong)) && !wrong && completes(&a, "the send"))
		completes(&b, "the receive");
	return finish();
}
