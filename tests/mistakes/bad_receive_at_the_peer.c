// Mistake: a message meets a receive whose region has gone, which the sender cannot know.
// Finds: request-failed
// Only on: shm0 mlx5_0
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	struct ibv_mr *mr = region(b.pd, b.buffer, 64, IBV_ACCESS_LOCAL_WRITE);

	post_receive(&b, piece(mr, 0, 64));
	if (wrong)
		succeeds(ibv_dereg_mr(mr), "ibv_dereg_mr");
	if (post_send(&a, piece(a.mr, 0, 64)) && completes(&a, "the send") && completes(&b, "the receive"))
		succeeds(ibv_dereg_mr(mr), "ibv_dereg_mr");
	return finish();
}
