// What the cases share. Each is run as
//
//   NAME DEVICE GID_INDEX ADDRESS wrong|right
//
// where ADDRESS is this host's own IP address on DEVICE. Whatever the device does, a case ends
// within 10 s with status 0. Its last line starts with one of these words:
//
//   worked   every call succeeded and the data was right
//   failed   a call or a completion failed, or the data was wrong
//   hung     something that it waited for did not come
//   crashed  a signal ended it
//   unable   it could not get as far as the mistake
//
// With EXTENDED in the environment, sends go through ibv_wr_* and polls through ibv_start_poll.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <netdb.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
	PORT = 1,
	DEPTH = 16,
	BUFFER = 256 << 10,
	QKEY = 0x1234,
	GRH = 40,
	PATIENCE_MS = 4500, // so a checker has 3 s and some to notice a wait
	LIMIT_S = 9,
	REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	EVERYTHING = IBV_ACCESS_LOCAL_WRITE | REMOTE,
};

static bool wrong, extended;
static const char *device_name, *own_address;
static int gid_index;

// The outcome

static const char *verdict;
static char story[1024];

// Adds to the last line. The first verdict stands. Returns false.
__attribute__((format(printf, 2, 3))) static inline bool note(const char *word, const char *format, ...)
{
	char text[256];
	size_t used = strlen(story);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	snprintf(story + used, sizeof(story) - used, "%s%s", used ? "; " : "", text);
	if (!verdict)
		verdict = word;
	return false;
}

static inline int report(void)
{
	printf("%s: %s\n", verdict ? verdict : "worked", *story ? story : "nothing went wrong");
	fflush(stdout);
	return 0;
}

// For calls that return 0, an errno, or -1 with errno.
static inline bool succeeds(int result, const char *call)
{
	return !result || note("failed", "%s gave %s", call, strerrorname_np(result == -1 ? errno : abs(result)));
}

#define NEED(step) \
	do { \
		if (!(step)) { \
			note("unable", "%s (%m)", #step); \
			exit(report()); \
		} \
	} while (0)

static inline void end_by_signal(int number)
{
	const char *line = number == SIGALRM ? "hung: still blocked after 9 s\n" :
			   number == SIGABRT ? "crashed: SIGABRT\n" : "crashed: bad memory access\n";

	(void)!write(STDOUT_FILENO, line, strlen(line));
	_exit(0);
}

static inline void start(int argc, char **argv)
{
	if (argc != 5 || (strcmp(argv[4], "wrong") && strcmp(argv[4], "right"))) {
		fprintf(stderr, "usage: %s DEVICE GID_INDEX ADDRESS wrong|right\n", argv[0]);
		exit(2);
	}
	device_name = argv[1];
	gid_index = atoi(argv[2]);
	own_address = argv[3];
	wrong = !strcmp(argv[4], "wrong");
	extended = getenv("EXTENDED");
	signal(SIGALRM, end_by_signal);
	signal(SIGABRT, end_by_signal);
	signal(SIGSEGV, end_by_signal);
	signal(SIGBUS, end_by_signal);
	signal(SIGPIPE, SIG_IGN);
	alarm(LIMIT_S);
}

// A child does not inherit the alarm.
static inline pid_t fork_with_limit(void)
{
	pid_t child = fork();

	NEED(child >= 0);
	if (!child)
		alarm(LIMIT_S - 1);
	return child;
}

// Time

static inline long now_ms(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static inline void pause_ms(int ms)
{
	usleep(ms * 1000);
}

// A thread that frees the main one from a call that would block for ever.
static struct {
	pthread_t thread;
	void (*action)(void);
	_Atomic bool called_off, used;
} rescue;

static inline void *await_rescue(void *unused)
{
	for (long end = now_ms() + PATIENCE_MS; now_ms() < end; pause_ms(10))
		if (rescue.called_off)
			return unused;
	rescue.used = true;
	rescue.action();
	return unused;
}

static inline void plan_rescue(void (*action)(void))
{
	rescue.action = action;
	NEED(!pthread_create(&rescue.thread, NULL, await_rescue, NULL));
}

static inline void end_rescue(const char *call)
{
	rescue.called_off = true;
	pthread_join(rescue.thread, NULL);
	if (rescue.used)
		note("hung", "%s blocked until another thread stepped in", call);
}

// The two ends. Each opens the device for itself, as two programs would.

struct end {
	// A case may set these before opening.
	enum ibv_qp_type type;
	int cqe;
	bool events;

	// It may change this between opening and bring_up.
	struct ibv_qp_attr attr;

	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	uint8_t *buffer;
};

// What one end tells the other.
struct card {
	union ibv_gid gid;
	uint16_t lid;
	uint32_t qp_num, psn, rkey;
	uint64_t buffer;
	enum ibv_mtu mtu;
};

static struct end a, b;

static inline uint8_t *map(void *at, size_t length)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED_NOREPLACE : 0);
	void *memory = mmap(at, length, PROT_READ | PROT_WRITE, flags, -1, 0);

	NEED(memory != MAP_FAILED);
	return memory;
}

static inline struct ibv_mr *region(struct ibv_pd *pd, void *memory, size_t length, unsigned access)
{
	struct ibv_mr *mr;

	NEED(mr = ibv_reg_mr(pd, memory, length, access));
	return mr;
}

static inline struct ibv_qp *make_qp(struct end *end)
{
	struct ibv_qp_init_attr_ex shape = {
		.qp_type = end->type ? end->type : IBV_QPT_RC, .send_cq = end->cq, .recv_cq = end->cq,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1,
			 .max_inline_data = 32 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | (extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0), .pd = end->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | (end->type == IBV_QPT_UD ? 0 :
			IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD),
	};
	struct ibv_qp *qp;

	NEED(qp = ibv_create_qp_ex(end->context, &shape));
	return qp;
}

static inline void open_end(struct end *end)
{
	struct ibv_device **list;
	struct ibv_port_attr port;

	NEED(list = ibv_get_device_list(NULL));
	for (int i = 0; list[i]; i++)
		if (!strcmp(ibv_get_device_name(list[i]), device_name))
			end->context = ibv_open_device(list[i]);
	ibv_free_device_list(list);
	NEED(end->context);
	NEED(!ibv_query_port(end->context, PORT, &port));
	NEED(end->pd = ibv_alloc_pd(end->context));
	if (end->events)
		NEED(end->channel = ibv_create_comp_channel(end->context));
	struct ibv_cq_init_attr_ex cq = { .cqe = end->cqe ? end->cqe : 16 * DEPTH, .channel = end->channel };

	NEED(end->cq = extended ? (struct ibv_cq *)ibv_create_cq_ex(end->context, &cq) :
				  ibv_create_cq(end->context, cq.cqe, NULL, end->channel, 0));
	end->qp = make_qp(end);
	end->buffer = map(NULL, BUFFER);
	end->mr = region(end->pd, end->buffer, BUFFER, EVERYTHING);
	memset(end->buffer, end == &a ? 'a' : 'b', BUFFER);
	end->attr = (struct ibv_qp_attr){
		.port_num = PORT, .qp_access_flags = REMOTE, .qkey = QKEY, .path_mtu = port.active_mtu,
		.sq_psn = end == &a ? 1000 : 2000, .max_rd_atomic = 1, .max_dest_rd_atomic = 1,
		.min_rnr_timer = 12, .rnr_retry = 7, .timeout = 15, .retry_cnt = 7,
	};
}

static inline struct card card_of(struct end *end)
{
	struct card card = { .qp_num = end->qp->qp_num, .psn = end->attr.sq_psn, .mtu = end->attr.path_mtu,
			     .buffer = (uintptr_t)end->buffer, .rkey = end->mr->rkey };
	struct ibv_port_attr port;

	NEED(!ibv_query_port(end->context, PORT, &port));
	NEED(!ibv_query_gid(end->context, PORT, gid_index, &card.gid));
	card.lid = port.lid;
	return card;
}

static inline void aim(struct end *end, struct card peer)
{
	end->attr.dest_qp_num = peer.qp_num;
	end->attr.rq_psn = peer.psn;
	end->attr.ah_attr = (struct ibv_ah_attr){
		.port_num = PORT, .dlid = peer.lid, .is_global = 1,
		.grh = { .dgid = peer.gid, .sgid_index = gid_index, .hop_limit = 1 },
	};
}

// Takes the QP from the state that it is in to `goal`. A refusal may be due to the mistake.
static inline void bring_up(struct end *end, enum ibv_qp_state goal)
{
	static const int connected[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				IBV_QP_RNR_RETRY,
	}, datagram[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN,
	};
	const int *masks = end->type == IBV_QPT_UD ? datagram : connected;

	while (end->attr.qp_state < goal) {
		int mask = IBV_QP_STATE | masks[++end->attr.qp_state];

		if (!succeeds(ibv_modify_qp(end->qp, &end->attr, mask), "ibv_modify_qp"))
			exit(report());
	}
	if (end->type == IBV_QPT_UD && !end->ah)
		NEED(end->ah = ibv_create_ah(end->pd, &end->attr.ah_attr));
}

static inline void open_pair(void)
{
	open_end(&a);
	open_end(&b);
	aim(&a, card_of(&b));
	aim(&b, card_of(&a));
}

static inline void bring_up_pair(void)
{
	bring_up(&a, IBV_QPS_RTS);
	bring_up(&b, IBV_QPS_RTS);
}

static inline void connect_pair(void)
{
	open_pair();
	bring_up_pair();
}

static inline void destroy_qp(struct end *end)
{
	if (end->qp)
		succeeds(ibv_destroy_qp(end->qp), "ibv_destroy_qp");
	end->qp = NULL;
}

static inline void close_end(struct end *end)
{
	if (!end->context)
		return;
	destroy_qp(end);
	if (end->ah)
		succeeds(ibv_destroy_ah(end->ah), "ibv_destroy_ah");
	if (end->mr)
		succeeds(ibv_dereg_mr(end->mr), "ibv_dereg_mr");
	if (end->cq)
		succeeds(ibv_destroy_cq(end->cq), "ibv_destroy_cq");
	if (end->channel)
		succeeds(ibv_destroy_comp_channel(end->channel), "ibv_destroy_comp_channel");
	succeeds(ibv_dealloc_pd(end->pd), "ibv_dealloc_pd");
	succeeds(ibv_close_device(end->context), "ibv_close_device");
	munmap(end->buffer, BUFFER);
	end->context = NULL;
}

static inline int finish(void)
{
	close_end(&a);
	close_end(&b);
	return report();
}

// Work

static inline struct ibv_sge piece(struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ .addr = (uintptr_t)mr->addr + offset, .length = length, .lkey = mr->lkey };
}

static inline bool post_receive(struct end *end, struct ibv_sge sge)
{
	struct ibv_recv_wr request = { .wr_id = sge.addr, .sg_list = &sge, .num_sge = 1 }, *refused;

	return succeeds(ibv_post_recv(end->qp, &request, &refused), "ibv_post_recv");
}

static inline int build(struct ibv_qp_ex *qp, struct ibv_sge sge, struct ibv_send_wr request)
{
	ibv_wr_start(qp);
	qp->wr_id = sge.addr;
	qp->wr_flags = request.send_flags & ~IBV_SEND_INLINE;
	if (request.opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else if (request.opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, request.wr.rdma.rkey, request.wr.rdma.remote_addr);
	else if (request.opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, request.wr.rdma.rkey, request.wr.rdma.remote_addr);
	else
		ibv_wr_atomic_fetch_add(qp, request.wr.atomic.rkey, request.wr.atomic.remote_addr, 1);
	if (qp->qp_base.qp_type == IBV_QPT_UD)
		ibv_wr_set_ud_addr(qp, request.wr.ud.ah, request.wr.ud.remote_qpn, request.wr.ud.remote_qkey);
	if (request.send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data(qp, (void *)(uintptr_t)sge.addr, sge.length);
	else
		ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
	return ibv_wr_complete(qp);
}

static inline bool post(struct end *end, struct ibv_sge sge, struct ibv_send_wr request)
{
	struct ibv_send_wr *refused;

	if (extended)
		return succeeds(build(ibv_qp_to_qp_ex(end->qp), sge, request), "ibv_wr_complete");
	request.wr_id = sge.addr;
	request.sg_list = &sge;
	request.num_sge = 1;
	return succeeds(ibv_post_send(end->qp, &request, &refused), "ibv_post_send");
}

static inline bool post_send(struct end *end, struct ibv_sge sge)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED };

	if (end->ah) {
		request.wr.ud.ah = end->ah;
		request.wr.ud.remote_qpn = end->attr.dest_qp_num;
		request.wr.ud.remote_qkey = end->attr.qkey;
	}
	return post(end, sge, request);
}

static inline bool post_rdma(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge sge, struct card peer)
{
	return post(end, sge, (struct ibv_send_wr){ .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
						    .wr.rdma = { peer.buffer, peer.rkey } });
}

static inline int poll_one(struct ibv_cq *plain, struct ibv_wc *wc)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)plain;
	int error;

	if (!extended)
		return ibv_poll_cq(plain, 1, wc);
	if ((error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){})))
		return error == ENOENT ? 0 : -error;
	wc->status = cq->status;
	ibv_end_poll(cq);
	return 1;
}

// Waits for one completion, and briefly once something has gone wrong.
static inline bool completes(struct end *end, const char *what)
{
	long limit = now_ms() + (verdict ? 200 : PATIENCE_MS);
	struct ibv_wc wc;
	int count;

	while (!(count = poll_one(end->cq, &wc)) && now_ms() < limit)
		pause_ms(1);
	if (count < 0)
		return note("failed", "ibv_poll_cq gave %d for %s", count, what);
	if (!count)
		return note("hung", "%s never completed", what);
	return !wc.status || note("failed", "%s: %s", what, ibv_wc_status_str(wc.status));
}

static inline bool holds(const uint8_t *memory, size_t length, uint8_t value)
{
	for (size_t i = 0; i < length; i++)
		if (memory[i] != value)
			return note("failed", "byte %zu is %#x and not %#x", i, memory[i], value);
	return true;
}

// Sends from a to b, and checks both completions and the data.
static inline bool transfer(struct ibv_sge from, struct ibv_sge to)
{
	if (!post_receive(&b, to) || !post_send(&a, from))
		return false;
	bool sent = completes(&a, "the send"), received = completes(&b, "the receive");

	return sent && received && holds((uint8_t *)(uintptr_t)to.addr + (b.ah ? GRH : 0), from.length, 'a');
}

// Writes from the start of a's buffer, and checks the completion and the data.
static inline bool write_to(struct card peer, uint32_t length)
{
	return post_rdma(&a, IBV_WR_RDMA_WRITE, piece(a.mr, 0, length), peer) && completes(&a, "the write") &&
	       holds((uint8_t *)(uintptr_t)peer.buffer, length, 'a');
}

// The connection manager

// ADDRESS with port 0.
static inline struct addrinfo *local_address(void)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM }, *found;

	NEED(!getaddrinfo(own_address, NULL, &hints, &found));
	return found;
}

// Acknowledges the next event, and returns its id.
static inline struct rdma_cm_id *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event, copy;

	NEED(!rdma_get_cm_event(channel, &event));
	copy = *event;
	rdma_ack_cm_event(event);
	if (copy.event != type) {
		note("failed", "%s came for %s", rdma_event_str(copy.event), rdma_event_str(type));
		exit(report());
	}
	return copy.id;
}
