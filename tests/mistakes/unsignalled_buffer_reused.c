// Mistake: one byte in the middle of an unsignalled write's buffer changes before a later completion.
// Finds: unsignalled-buffer-changed
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct card peer = card_of(&b);

	post(&a, piece(a.mr, 0, 65536), (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { peer.buffer, peer.rkey } });
	a.buffer[wrong ? 40000 : 65536]++;
	write_to(peer, 64);
	return finish();
}
