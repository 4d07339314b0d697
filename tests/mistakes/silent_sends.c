// Mistake: no request is signalled, so an adapter never frees a place in the send queue.
// Finds: never-signalled
#include "common.h"

int main(int argc, char **argv)
{
	int posted;

	start(argc, argv);
	connect_pair();
	struct card peer = card_of(&b);

	for (posted = 0; posted < 16 * DEPTH; posted++) {
		bool signalled = !wrong && posted % 8 == 7;
		struct ibv_send_wr request = {
			.opcode = IBV_WR_RDMA_WRITE, .send_flags = signalled ? IBV_SEND_SIGNALED : 0,
			.wr.rdma = { peer.buffer, peer.rkey },
		};

		if (!post(&a, piece(a.mr, 0, 64), request) || (signalled && !completes(&a, "a write")))
			break;
		// Slowly enough for any device to keep up.
		pause_ms(2);
	}
	note(NULL, "%d writes were posted", posted);
	return finish();
}
