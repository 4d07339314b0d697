// Mistake: a forked child binds an id that its parent has made.
// Finds: use-after-fork
// Only on: shm0 rxe0
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	struct addrinfo *self = local_address();
	struct rdma_cm_id *id;

	NEED(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	if (!fork_with_limit())
		_exit(wrong && rdma_bind_addr(id, self->ai_addr));
	wait(NULL);
	succeeds(rdma_destroy_id(id), "rdma_destroy_id");
	freeaddrinfo(self);
	return finish();
}
