/* On shm0 as on the kernel, an id costs no descriptor, and other ids and processes cost it nothing. */
#include "fixture/process.h"
#include "fixture/rsocket.h"
#include "fixture/shm.h"

#include <sys/resource.h>

/* Lets the process open this many more descriptors. */
static void leave_descriptors(int count)
{
	int lowest = dup(STDOUT_FILENO);

	OK(close(lowest));
	set_limit(RLIMIT_NOFILE, lowest + count);
}

/* Finding it takes a descriptor. */
static struct sockaddr *host(void)
{
	static struct sockaddr *address;

	return address ?: (address = own_address());
}

/* Terms for an id without a QP. */
static struct rdma_conn_param bare = { .qp_num = 1 };

static struct rdma_cm_id *call(struct rdma_event_channel *channel, uint16_t port)
{
	struct rdma_cm_id *id = new_id_on(channel);

	resolve(id, with_port(host(), port));
	return id;
}

/* The next event, which is acknowledged, must be of this type. Returns its id. */
static struct rdma_cm_id *take(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next_event(channel);
	struct rdma_cm_id *id = event->id;

	CHECK_STR(rdma_event_str(event->event), rdma_event_str(type));
	OK(rdma_ack_cm_event(event));
	return type == RDMA_CM_EVENT_CONNECT_REQUEST ? own_id(id) : id;
}

static void connect_bare(struct rdma_event_channel *channel, uint16_t port)
{
	OK(rdma_connect(call(channel, port), &bare));
	OK(rdma_establish(take(channel, RDMA_CM_EVENT_CONNECT_RESPONSE)));
}

static void accept_bare(struct rdma_event_channel *channel)
{
	OK(rdma_accept(take(channel, RDMA_CM_EVENT_CONNECT_REQUEST), &bare));
	take(channel, RDMA_CM_EVENT_ESTABLISHED);
}

CASE(ids_need_no_descriptor)
{
	bool is_parent = split_process();
	struct rdma_event_channel *channel;

	need_shm0();
	channel = new_channel();
	host();
	leave_descriptors(0);
	for (int i = 0; i < 100; i++) {
		uint16_t port = 0;

		if (is_parent) {
			struct rdma_cm_id *listener = new_id_on(channel);

			OK(set_flag(listener, RDMA_OPTION_ID_REUSEADDR, i % 2));
			OK(rdma_bind_addr(listener, host()));
			OK(rdma_listen(listener, 1));
			port = ntohs(rdma_get_src_port(listener));
		}
		share(is_parent, &port, sizeof(port));
		is_parent ? accept_bare(channel) : connect_bare(channel, port);
	}
	FAILS_WITH(rdma_create_event_channel(), NULL, EMFILE);
	meet();
}

CASE(a_channel_is_one_descriptor)
{
	need_shm0();
	new_channel();
	context();
	leave_descriptors(2);
	new_channel();
	OWN(ibv_create_comp_channel(context()));
	FAILS_WITH(ibv_create_comp_channel(context()), NULL, EMFILE);
}

/* The library cannot keep a descriptor for each of them, and must still notice each one's death. */
CASE(more_peers_than_descriptors)
{
	enum { PEERS = 24 };
	int rank = split_processes(PEERS);
	struct rdma_event_channel *channel;
	struct rdma_cm_id *listener;
	uint16_t port;

	need_shm0();
	if (rank != PARENT) {
		share(false, &port, sizeof(port));
		connect_bare(new_channel(), port);
		pause();
	}
	listener = listening_id(own_address());
	channel = listener->channel;
	port = ntohs(rdma_get_src_port(listener));
	set_limit(RLIMIT_NOFILE, PEERS - 4);
	for (int i = 0; i < PEERS; i++) {
		attend_to(i);
		share(true, &port, sizeof(port));
		accept_bare(channel);
	}
	for (int i = 0; i < PEERS; i++) {
		attend_to(i);
		kill_child();
	}
	for (int i = 0; i < PEERS; i++)
		take(channel, RDMA_CM_EVENT_DISCONNECTED);
}

/* More requests wait for it than the kernel would buffer, and all arrive when it goes on. */
CASE(stopped_listener_delays_nobody_else)
{
	enum { REQUESTS = 400 };
	int rank = split_processes(2);
	struct rdma_event_channel *waiting;
	uint16_t ports[2];

	need_shm0();
	if (rank != PARENT) {
		struct rdma_cm_id *listener = listening_id(own_address());

		ports[rank] = ntohs(rdma_get_src_port(listener));
		share(true, &ports[rank], sizeof(*ports));
		if (rank == 1)
			accept_bare(listener->channel);
		for (int i = 0; rank == 0 && i < REQUESTS; i++)
			OK(rdma_reject(take(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST), NULL, 0));
		meet_all();
		return;
	}
	for (int i = 1; i >= 0; i--) {
		attend_to(i);
		share(false, &ports[i], sizeof(*ports));
	}
	stop_child();
	waiting = new_channel();
	for (int i = 0; i < REQUESTS; i++)
		OK(rdma_connect(call(waiting, ports[0]), &bare));
	connect_bare(new_channel(), ports[1]);
	FAILS_WITH(rdma_bind_addr(new_id(), with_port(host(), ports[0])), -1, EADDRNOTAVAIL);
	expect_silence(waiting);
	continue_child();
	for (int i = 0; i < REQUESTS; i++)
		take(waiting, RDMA_CM_EVENT_REJECTED);
	meet_all();
}

/* Neither end is left waiting. */
CASE(listener_runs_out_of_descriptors, "endpoint rsocket")
{
	bool is_parent = split_process();
	struct rdma_cm_id *listener = NULL, *id;
	uint16_t port = 0;
	int fd = -1;

	need_shm0();
	if (variant("rsocket"))
		fd = new_rsocket(SOCK_STREAM);
	if (is_parent && variant("rsocket")) {
		port = port_of(start_listening(fd));
		/* A thread's first sleep takes a descriptor. */
		CHECK_EQ(poll_rsocket(fd, POLLIN, QUIET_MS), 0);
	} else if (is_parent) {
		OK(rdma_bind_addr(listener = new_id_on(NULL), own_address()));
		OK(rdma_listen(listener, 1));
		port = ntohs(rdma_get_src_port(listener));
	}
	if (is_parent)
		leave_descriptors(0);
	share(is_parent, &port, sizeof(port));
	if (is_parent) {
		FAILS_WITH(listener ? rdma_get_request(listener, &id) : raccept(fd, NULL, NULL), -1, EMFILE);
	} else if (variant("rsocket")) {
		struct sockaddr *address = with_port(host(), port);

		FAILS_WITH(rconnect(fd, address, size_of(address)), -1, ECONNREFUSED);
	} else {
		OK(rdma_connect(id = call(new_channel(), port), &bare));
		await_rejection(id, REJECT_CONSUMER);
	}
	meet();
}

CASE(no_thread_to_be_had, "noroot")
{
	need_shm0();
	set_limit(RLIMIT_NPROC, 0);
	FAILS_WITH(rdma_create_event_channel(), NULL, EAGAIN);
	set_limit(RLIMIT_NPROC, SIZE_MAX);
	established_link();
}

/* Each thing is made until a call fails, which must be with ENOMEM, and not by ending the process. */
CASE(memory_runs_out, "ids pds cqs")
{
	enum { MOST = 1 << 20 };
	struct rdma_event_channel *channel;
	void **made = new_pages(MOST * sizeof(*made)), **heap = NULL, **block;
	int count = 0;

	need_shm0();
	channel = new_channel();
	OWN(ibv_alloc_pd(context()));
	set_limit(RLIMIT_AS, status_bytes("VmSize"));
	set_limit(RLIMIT_DATA, status_bytes("VmData"));
	for (; (block = malloc(sizeof(*block))); heap = block)
		*block = heap;
	for (; count < MOST; count++) {
		if (variant("ids"))
			rdma_create_id(channel, (struct rdma_cm_id **)&made[count], NULL, RDMA_PS_TCP);
		else if (variant("pds"))
			made[count] = ibv_alloc_pd(context());
		else
			made[count] = ibv_create_cq(context(), 1, NULL, NULL, 0);
		if (!made[count])
			break;
	}
	CHECK_EQ(errno, ENOMEM);
	while (count--)
		OK(variant("ids") ? rdma_destroy_id(made[count]) :
		   variant("pds") ? ibv_dealloc_pd(made[count]) : ibv_destroy_cq(made[count]));
	set_limit(RLIMIT_AS, SIZE_MAX);
	set_limit(RLIMIT_DATA, SIZE_MAX);
	for (; (block = heap); free(block))
		heap = *block;
	established_link();
}
