/* Under any resource limit a device works or says why not. It never ends the process, or hangs it. */
#include "fixture/shm.h"
#include "fixture/star.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { MIB = 1 << 20 };

static const struct limit {
	const char *word;
	int resource;
	/* A limit that a batch system might set, above what the process has before it opens a device. */
	size_t ample;
	/* The least but zero that a sweep tries, and the factor in percent from each to the next. */
	size_t least, growth;
} limits[] = {
	{ "fsize", RLIMIT_FSIZE, 1024 * MIB, 4096, 400 },
	{ "as", RLIMIT_AS, 1024 * MIB, 64 << 10, 200 },
	{ "data", RLIMIT_DATA, 64 * MIB, 16 << 10, 200 },
	{ "nofile", RLIMIT_NOFILE, 32, 1, 110 },
	{ "memlock", RLIMIT_MEMLOCK, 8 * MIB, 4096, 800 },
	{ "sigpending", RLIMIT_SIGPENDING, 0, 1, 200 },
	{ "msgqueue", RLIMIT_MSGQUEUE, 0, 1, 200 },
	{ "stack", RLIMIT_STACK, 256 << 10, 1, 200 },
	/* It counts all of the user's processes, so nothing but zero has a known effect. */
	{ "nproc", RLIMIT_NPROC, 0, 1, 200 },
};

static const struct limit *variant_limit(void)
{
	for (size_t i = 0; i < COUNT(limits); i++)
		if (variant(limits[i].word))
			return &limits[i];
	FAIL("the variant names no limit");
}

/* The dynamic loader's log would be the first file to meet a limit on sizes. */
static void silence_the_loader(void)
{
	const char *log = getenv("LD_DEBUG_OUTPUT");
	char link[32], path[PATH_MAX];

	for (int fd = 3; log && fd < 16; fd++) {
		snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
		if (readlink(link, path, sizeof(path)) > (ssize_t)strlen(log) && !memcmp(path, log, strlen(log)))
			CHECK(dup2(open("/dev/null", O_WRONLY), fd) == fd);
	}
}

/* Lets the process have this much more than it has. */
static void leave_room(size_t room)
{
	int resource = variant_limit()->resource, free_descriptor = dup(STDOUT_FILENO);

	OK(close(free_descriptor));
	if (resource == RLIMIT_FSIZE)
		silence_the_loader();
	set_limit(resource, room + (resource == RLIMIT_AS	? status_bytes("VmSize") :
				    resource == RLIMIT_DATA	? status_bytes("VmData") :
				    resource == RLIMIT_NOFILE	? (size_t)free_descriptor : 0));
}

static void move_everything(struct end *a)
{
	FOR_EACH_OPCODE(opcode, a)
		move(a, opcode, 0, 100, at_most(a, opcode, 20000));
}

CASE(ample, "fsize as data nofile memlock sigpending msgqueue stack", "2p-noroot")
{
	leave_room(variant_limit()->ample);
	move_everything(connected_pair((struct shape){ .channel = true }));
}

/* Shared memory is a file to the kernel, but direct mode must not need a large one. */
CASE(ample_for_direct_mode, "fsize as", "2p-hot")
{
	leave_room(variant_limit()->ample);
	move_everything(connected_pair((struct shape){}));
}

static bool is_shortage(int error)
{
	return error == ENOMEM || error == EMFILE || error == EAGAIN || error == EFBIG;
}

/* Ends the case if the call fails, as long as it says why. */
#define UNLESS_SHORT(call)                                                              \
	({                                                                              \
		errno = 0;                                                              \
		__auto_type made_ = (call);                                             \
		if (!made_ && !is_shortage(errno))                                      \
			FAIL("%s: %m", #call);                                          \
		if (!made_)                                                             \
			finish_case();                                                  \
		made_;                                                                  \
	})

static void connect_unless_short(struct end *end)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		UNLESS_SHORT(!(errno = try_move_to(end, state, required_attributes(end->type, state))));
}

static size_t room;

static void start_with_little(void)
{
	struct end *end = lay_out((struct shape){});
	struct ibv_device *device = find_device(options.device);
	struct ibv_qp_init_attr init;
	struct ibv_port_attr port;
	struct ibv_context *opened;
	struct ibv_send_wr *wr;

	doing("with room for %zu", room);
	leave_room(room);
	opened = OWN(UNLESS_SHORT(ibv_open_device(device)));
	OK(ibv_query_port(opened, options.port, &port));
	end->here = true;
	end->pd = OWN(UNLESS_SHORT(ibv_alloc_pd(opened)));
	end->mr = OWN(UNLESS_SHORT(ibv_reg_mr(end->pd, end->buffer, end->size,
					      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)));
	end->channel = OWN(UNLESS_SHORT(ibv_create_comp_channel(opened)));
	end->send_cq = OWN(UNLESS_SHORT(ibv_create_cq(opened, 1000, NULL, end->channel, 0)));
	init = small_qp(IBV_QPT_RC, end->send_cq);
	end->qp = OWN(UNLESS_SHORT(ibv_create_qp(end->pd, &init)));
	end->card = (struct card){ .qp_num = end->qp->qp_num, end->mr->lkey, end->mr->rkey };
	end->attr = (struct ibv_qp_attr){
		.port_num = options.port, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024, .ah_attr = { .dlid = port.lid, .port_num = options.port },
		.dest_qp_num = end->qp->qp_num, .timeout = 18, .retry_cnt = 7,
	};
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		struct ibv_global_route *grh = &end->attr.ah_attr.grh;

		end->attr.ah_attr.is_global = grh->hop_limit = 1;
		grh->sgid_index = options.gid_index < 0 ? 0 : options.gid_index;
		OK(ibv_query_gid(opened, options.port, grh->sgid_index, &grh->dgid));
	}
	connect_unless_short(end);
	/* What could be set up works, and keeps working if the device fails to make it faster. */
	wr = request(end, IBV_WR_RDMA_WRITE, 0, end->size / 2, end->size / 2);
	for (int i = 0; i < 200; i++) {
		post(end, wr);
		expect_done(end, wr, IBV_WC_SUCCESS);
	}
	CHECK(!memcmp(end->buffer + end->size / 2, end->shadow, end->size / 2));
}

/* Each limit from zero upwards, so that each step of setting up is the first to run short. */
CASE(tight, "fsize as data nofile memlock nproc", "noroot")
{
	const struct limit *limit = variant_limit();

	need_shm0();
	for (room = 0; room <= limit->ample;) {
		repeat(1, start_with_little);
		room = room ? room * limit->growth / 100 + 1 : limit->least;
	}
}

/* A process that has run out of something refuses a new peer in so many words, or serves it. */
CASE(exhausted_at_first_contact, "fsize as nofile nproc", "rc-2p-noroot ud-2p-noroot")
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 100);
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);
	int error = 0;

	need_ib_transport();
	bring_up_to(b, IBV_QPS_RTS);
	post_receive(b, recv);
	if (a->here && a->type == IBV_QPT_UD)
		wr->wr.ud.ah = OWN(ibv_create_ah(a->pd, &a->attr.ah_attr));
	leave_room(0);
	for (enum ibv_qp_state state = IBV_QPS_INIT; a->here && !error && state <= IBV_QPS_RTS; state++)
		error = try_move_to(a, state, required_attributes(a->type, state));
	CHECK(!error || is_shortage(error));
	if (a->here && !error) {
		post(a, wr);
		error = await_completion(a->send_cq).status;
		/* The peer has done nothing wrong, so a failure must not blame it. */
		CHECK(!error || error == IBV_WC_LOC_QP_OP_ERR || error == IBV_WC_GENERAL_ERR);
	}
	share(a->here, &error, sizeof(error));
	if (!error) {
		model(a, wr, recv);
		expect_arrival(b, recv, wr);
	}
	verify(b);
}

static void one_message_each(struct star *star, int peers)
{
	for (int i = 0; i < peers; i++) {
		if (!star->mine)
			attend_to(i);
		else if (i != star->rank)
			continue;
		move(star->clients[i]->peer, IBV_WR_SEND, 0, 0, 100);
	}
}

/* A connection costs no descriptor, so the limit does not bound how many processes a server has. */
CASE(more_peers_than_descriptors, "rc ud")
{
	enum { PEERS = 48, SPARE = 16 };
	struct star *star;

	/* The lines to the children are the case's, so they come on top. */
	set_limit(RLIMIT_NOFILE, count_files("/proc/self/fd/*") + PEERS + SPARE);
	star = connected_star(PEERS, (struct shape){});
	one_message_each(star, PEERS);
}

/* Low-latency programs lock all their memory first, and are sized accordingly. */
CASE(locking_all_memory_costs_little, "rc rc-srq")
{
	enum { PEERS = 8 };
	size_t before = status_bytes("VmRSS"), gained;
	struct star *star;

	/* An ordinary user's limit is some megabytes, which the case itself would use up if locked. */
	set_limit(RLIMIT_MEMLOCK, SIZE_MAX);
	OK(mlockall(MCL_FUTURE));
	star = connected_star(PEERS, (struct shape){ .size = 4096, .depth = 16 });
	one_message_each(star, PEERS);
	gained = status_bytes("VmRSS") - before;
	if (!star->mine && gained > 32 * MIB)
		FAIL("the device and its connections made %zu MiB resident", gained / MIB);
}

/* Daemons set a umask for their own files and sockets, and leave it set. */
CASE(umask, "0177 0777 0000", "2p-noroot")
{
	mode_t mask = variant("0177") ? 0177 : variant("0777") ? 0777 : 0;

	if (!is_kernel_device())
		use_private_fabric();
	umask(mask);
	move_everything(connected_pair((struct shape){}));
	CHECK_EQ(umask(0), mask);
}
