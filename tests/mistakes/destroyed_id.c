// Mistake: an id is bound after rdma_destroy_id.
// Finds: use-after-destroy
// Only on: shm0 rxe0
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	struct addrinfo *self = local_address();
	struct rdma_cm_id *id;

	NEED(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	if (wrong)
		rdma_destroy_id(id);
	if (succeeds(rdma_bind_addr(id, self->ai_addr), "rdma_bind_addr"))
		rdma_destroy_id(id);
	freeaddrinfo(self);
	return finish();
}
