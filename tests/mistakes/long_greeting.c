// Mistake: rdma_connect is given 57 bytes of private data, and InfiniBand and RoCE carry 56.
// Finds: call-refused
// Only on: shm0 rxe0
#include "common.h"

static void give_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr shape = { .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 1, 1, 0 } };

	NEED(!rdma_create_qp(id, NULL, &shape));
}

static void dispose(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	succeeds(rdma_destroy_id(id), "rdma_destroy_id");
}

int main(int argc, char **argv)
{
	struct rdma_event_channel *serving, *calling;
	struct rdma_cm_id *listener, *client, *server;
	char greeting[57] = "hello";

	start(argc, argv);
	struct addrinfo *self = local_address();
	struct rdma_conn_param request = {
		.private_data = greeting, .private_data_len = wrong ? 57 : 56, .retry_count = 7, .rnr_retry_count = 7,
	};

	NEED((serving = rdma_create_event_channel()) && (calling = rdma_create_event_channel()));
	NEED(!rdma_create_id(serving, &listener, NULL, RDMA_PS_TCP));
	NEED(!rdma_bind_addr(listener, self->ai_addr) && !rdma_listen(listener, 1));
	NEED(!rdma_create_id(calling, &client, NULL, RDMA_PS_TCP));
	NEED(!rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), 2000));
	next_event(calling, RDMA_CM_EVENT_ADDR_RESOLVED);
	NEED(!rdma_resolve_route(client, 2000));
	next_event(calling, RDMA_CM_EVENT_ROUTE_RESOLVED);
	give_qp(client);

	if (succeeds(rdma_connect(client, &request), "rdma_connect")) {
		server = next_event(serving, RDMA_CM_EVENT_CONNECT_REQUEST);
		give_qp(server);
		NEED(!rdma_accept(server, NULL));
		next_event(calling, RDMA_CM_EVENT_ESTABLISHED);
		next_event(serving, RDMA_CM_EVENT_ESTABLISHED);
		NEED(!rdma_disconnect(client));
		next_event(serving, RDMA_CM_EVENT_DISCONNECTED);
		NEED(!rdma_disconnect(server));
		next_event(calling, RDMA_CM_EVENT_DISCONNECTED);
		dispose(server);
	}
	dispose(client);
	dispose(listener);
	rdma_destroy_event_channel(calling);
	rdma_destroy_event_channel(serving);
	freeaddrinfo(self);
	return finish();
}
