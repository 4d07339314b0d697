// Mistake: each of two processes keeps its own path MTU, though it was told the other's.
// Finds: mtu-mismatch
#include "common.h"

static struct card meet(struct end *end, enum ibv_mtu mtu, int line)
{
	struct card own, peer;
	char ready = 0;

	open_end(end);
	end->attr.path_mtu = mtu;
	own = card_of(end);
	NEED(write(line, &own, sizeof(own)) > 0 && read(line, &peer, sizeof(peer)) > 0);
	aim(end, peer);
	if (!wrong && peer.mtu < mtu)
		end->attr.path_mtu = peer.mtu;
	bring_up(end, IBV_QPS_RTS);
	NEED(write(line, &ready, 1) > 0 && read(line, &ready, 1) > 0);
	return peer;
}

int main(int argc, char **argv)
{
	int lines[2];
	char end;

	start(argc, argv);
	NEED(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, lines));
	if (!fork_with_limit()) {
		close(lines[0]);
		meet(&b, IBV_MTU_512, lines[1]);
		NEED(!read(lines[1], &end, 1));
		close_end(&b);
		return 0;
	}
	close(lines[1]);
	struct card peer = meet(&a, IBV_MTU_1024, lines[0]);

	if (post_rdma(&a, IBV_WR_RDMA_READ, piece(a.mr, 0, 8192), peer) && completes(&a, "the read"))
		holds(a.buffer, 8192, 'b');
	close(lines[0]);
	wait(NULL);
	return finish();
}
