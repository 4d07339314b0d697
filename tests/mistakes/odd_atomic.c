// Mistake: the remote address of a fetch-and-add is not a multiple of 8.
// Finds: misaligned-atomic
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct card peer = card_of(&b);
	struct ibv_send_wr request = {
		.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .send_flags = IBV_SEND_SIGNALED,
		.wr.atomic = { .remote_addr = peer.buffer + (wrong ? 4 : 8), .rkey = peer.rkey, .compare_add = 1 },
	};

	if (post(&a, piece(a.mr, 0, 8), request) && completes(&a, "the fetch-and-add"))
		holds(a.buffer, 8, 'b');
	return finish();
}
