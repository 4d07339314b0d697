/* Connections by the thousand leave nothing behind. */
#include "fixture/cm.h"
#include "fixture/process.h"
#include "fixture/task.h"

#include <malloc.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { THREADS = 8, REJECT_EVERY = 7, KILL_EVERY = 100 };

static struct sockaddr *address;
static int cycles_each;

/* A thread's own listener and channels, which last through all its cycles. */
struct worker {
	struct rdma_cm_id *listener;
	struct rdma_event_channel *calls;
	int orders;	/* to the process that breeds its victims */
};

/* Skips the events that follow a disconnection at some time or other. */
static struct rdma_cm_id *take(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	for (;;) {
		struct rdma_cm_event *event = next_event(channel), seen = *event;

		OK(rdma_ack_cm_event(event));
		if (seen.event == type)
			return seen.id;
		CHECK_STR(rdma_event_str(seen.event), "RDMA_CM_EVENT_TIMEWAIT_EXIT");
	}
}

static void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, NULL);

	OK(rdma_create_qp(id, NULL, &init));
}

static struct rdma_cm_id *call(struct rdma_event_channel *channel, struct sockaddr *listener)
{
	struct rdma_cm_id *id;

	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, listener, WAIT_MS));
	take(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, WAIT_MS));
	take(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_qp(id);
	OK(rdma_connect(id, NULL));
	return id;
}

static void destroy(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	OK(rdma_destroy_id(id));
}

static void cycle(struct worker *worker, bool reject)
{
	struct rdma_event_channel *answers = worker->listener->channel;
	struct rdma_cm_id *caller = call(worker->calls, rdma_get_local_addr(worker->listener));
	struct rdma_cm_id *callee = take(answers, RDMA_CM_EVENT_CONNECT_REQUEST);

	if (reject) {
		OK(rdma_reject(callee, NULL, 0));
		CHECK(take(worker->calls, RDMA_CM_EVENT_REJECTED) == caller);
	} else {
		add_qp(callee);
		OK(rdma_accept(callee, NULL));
		CHECK(take(worker->calls, RDMA_CM_EVENT_ESTABLISHED) == caller);
		CHECK(take(answers, RDMA_CM_EVENT_ESTABLISHED) == callee);
		OK(rdma_disconnect(caller));
		CHECK(take(answers, RDMA_CM_EVENT_DISCONNECTED) == callee);
		OK(rdma_disconnect(callee));
		CHECK(take(worker->calls, RDMA_CM_EVENT_DISCONNECTED) == caller);
	}
	destroy(callee);
	destroy(caller);
}

/* For each port that it is sent, starts a process that connects there, and kills it when told. */
static _Noreturn void breed_victims(int orders)
{
	uint16_t port;

	while (read(orders, &port, sizeof(port)) > 0) {
		pid_t victim = fork();

		if (!victim) {
			struct rdma_event_channel *channel = rdma_create_event_channel();

			OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
			call(channel, with_port(address, port));
			take(channel, RDMA_CM_EVENT_ESTABLISHED);
			pause();
		}
		CHECK(victim > 0 && read(orders, &port, sizeof(port)) > 0);
		OK(kill(victim, SIGKILL));
		CHECK_EQ(waitpid(victim, NULL, 0), victim);
	}
	_exit(EXIT_SUCCESS);
}

/* Before any use of the library, so that its victims inherit nothing. */
static int start_breeder(void)
{
	int ends[2];
	pid_t breeder;

	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	CHECK((breeder = fork()) >= 0);
	if (!breeder) {
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		close(ends[0]);
		breed_victims(ends[1]);
	}
	close(ends[1]);
	return ends[0];
}

static void cycle_with_a_victim(struct worker *worker)
{
	struct rdma_event_channel *answers = worker->listener->channel;
	uint16_t port = ntohs(rdma_get_src_port(worker->listener));
	struct rdma_cm_id *callee;

	CHECK_EQ(write(worker->orders, &port, sizeof(port)), sizeof(port));
	add_qp(callee = take(answers, RDMA_CM_EVENT_CONNECT_REQUEST));
	OK(rdma_accept(callee, NULL));
	CHECK(take(answers, RDMA_CM_EVENT_ESTABLISHED) == callee);
	CHECK_EQ(write(worker->orders, &port, sizeof(port)), sizeof(port));
	CHECK(take(answers, RDMA_CM_EVENT_DISCONNECTED) == callee);
	destroy(callee);
}

static void work(void *worker)
{
	for (int i = 0; i < cycles_each; i++) {
		if (i % KILL_EVERY == 0)
			cycle_with_a_victim(worker);
		else
			cycle(worker, i % REJECT_EVERY == 1);
	}
}

static void run_workers(struct worker *workers, int cycles)
{
	struct task *tasks[THREADS];

	cycles_each = cycles;
	for (int i = 0; i < THREADS; i++)
		tasks[i] = start_task(work, &workers[i]);
	for (int i = 0; i < THREADS; i++)
		finish_task_within(tasks[i], 6 * WAIT_MS);
}

struct level {
	long descriptors, threads, heap, shared_files, shared_bytes;
};

static struct level measure(void)
{
	struct mallinfo2 heap = mallinfo2();
	struct level level = {
		.descriptors = count_files("/proc/self/fd/*"),
		.threads = count_files("/proc/self/task/*"),
		.heap = heap.uordblks + heap.hblkhd,
	};
	FILE *maps = fopen("/proc/self/maps", "r");
	unsigned long start, end, inode, seen[64];
	char rights[8];

	while (fscanf(maps, "%lx-%lx %7s %*s %*s %lu%*[^\n]", &start, &end, rights, &inode) >= 4) {
		int at = 0;

		if (rights[3] != 's')
			continue;
		level.shared_bytes += end - start;
		while (at < level.shared_files && seen[at] != inode)
			at++;
		CHECK(at < (int)COUNT(seen));
		seen[at] = inode;
		level.shared_files += at == level.shared_files;
	}
	fclose(maps);
	return level;
}

/* The library's thread may take a moment to let go of a dead peer. */
static struct level settled_level(void)
{
	sleep_ms(10 * QUIET_MS);
	return measure();
}

/*
 * The slack in the heap is less than 7 bytes a cycle. Shared memory grows to what the threads happen
 * to need at one time, and its slack is about 200 bytes a cycle.
 */
CASE(leave_nothing, "200 10000")
{
	struct worker workers[THREADS];
	struct level before, after;

	NEED(!is_kernel_device(), "needs shm0");
	address = own_address();
	for (int i = 0; i < THREADS; i++)
		workers[i].orders = start_breeder();
	for (int i = 0; i < THREADS; i++) {
		workers[i].listener = listening_id(address);
		workers[i].calls = new_channel();
	}
	run_workers(workers, 10);
	before = settled_level();
	run_workers(workers, (variant("200") ? 200 : 10000) / THREADS);
	after = settled_level();
	CHECK_EQ(after.descriptors, before.descriptors);
	CHECK_EQ(after.threads, before.threads);
	CHECK_EQ(after.shared_files, before.shared_files);
	if (after.shared_bytes > before.shared_bytes + (2 << 20))
		FAIL("shared memory grew from %ld to %ld bytes", before.shared_bytes, after.shared_bytes);
	if (after.heap > before.heap + 65536)
		FAIL("the heap grew from %ld to %ld bytes", before.heap, after.heap);
}
