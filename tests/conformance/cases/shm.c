/* What shm0 promises beyond an adapter. */
#include "fixture/network.h"
#include "fixture/shm.h"
#include "fixture/work.h"

#include <sys/resource.h>
#include <sys/wait.h>

CASE(forked_child_cannot_use_the_context)
{
	struct end *a;
	struct ibv_send_wr *bad;

	need_shm0();
	a = connected_pair((struct shape){});
	if (!split_process()) {
		CHECK_EQ(try_post(a, request(a, IBV_WR_RDMA_WRITE, 0, 0, 100), &bad), EACCES);
		for (struct end *end = a; end; end = end == a ? a->peer : NULL) {
			release(end->qp);
			release(end->mr);
			release(end->send_cq);
			release(end->recv_cq);
			release(end->pd);
		}
		release(context());
		meet();
		pause();
	}
	meet();
	kill_child();
	FOR_EACH_OPCODE(opcode, a)
		move(a, opcode, 1000 * opcode, 1000 * opcode, 1000);
}

CASE(closing_leaves_no_thread_or_descriptor)
{
	struct ibv_device *device = find_device(options.device);
	size_t descriptors = count_files("/proc/self/fd/*");

	need_shm0();
	for (int round = 0; round < 50; round++)
		release(OWN(ibv_open_device(device)));
	EVENTUALLY(count_files("/proc/self/task/*") == 1);
	CHECK_EQ(count_files("/proc/self/fd/*"), descriptors);
}

static void use_and_end(void)
{
	struct end *a = connected_pair((struct shape){});

	move(a, IBV_WR_SEND, 0, 0, 100);
	if (variant("closing"))
		return;
	if (a->here)
		CHECK(wait(NULL) > 0);
	exit(EXIT_SUCCESS);
}

/* Most programs end with the device open. */
CASE(folder_goes_with_the_last_program, "closing exiting", "rc-2p rc-2p-hot")
{
	const char *folder = use_private_fabric();

	repeat(1, use_and_end);
	FAILS_WITH(access(folder, F_OK), -1, ENOENT);
}

CASE(idle_qp_lets_go_of_a_dead_peer, "ud-2p")
{
	struct end *a;
	size_t mappings;

	need_shm0();
	a = connected_pair((struct shape){});
	move(a, IBV_WR_SEND, 0, 0, 100);
	if (!a->here)
		pause();
	mappings = footprint().mappings;
	kill_child();
	EVENTUALLY(footprint().mappings < mappings);
}

/* The next series starts afresh. */
CASE(request_that_lacks_a_part_posts_nothing, "ud-ex rc-ex")
{
	struct end *a;

	need_shm0();
	a = connected_pair((struct shape){});
	ibv_wr_start(a->qp_ex);
	a->qp_ex->wr_flags = IBV_SEND_SIGNALED;
	if (variant("ud"))
		ibv_wr_send(a->qp_ex);
	else
		ibv_wr_atomic_fetch_add(a->qp_ex, a->peer->card.rkey, (uintptr_t)a->peer->buffer, 1);
	CHECK_EQ(ibv_wr_complete(a->qp_ex), EINVAL);
	ibv_wr_start(a->qp_ex);
	ibv_wr_set_sge(a->qp_ex, a->card.lkey, (uintptr_t)a->buffer, 8);
	CHECK_EQ(ibv_wr_complete(a->qp_ex), EINVAL);
	expect_quiet(a);
	move(a, IBV_WR_SEND, 0, 0, 100);
}

CASE(idle_device_uses_no_processor_time)
{
	struct end *a;

	need_shm0();
	a = connected_pair((struct shape){ .channel = true });
	move(a, IBV_WR_SEND, 0, 0, 100);
	OK(ibv_req_notify_cq(a->peer->recv_cq, false));
	expect_idle();
}

/* Other devices need not report this completion, but UCX sleeps without polling again. */
CASE(arming_reports_what_came_after_an_empty_poll, "polled unpolled solicited")
{
	struct ibv_send_wr *wr;
	struct ibv_recv_wr *recv;
	struct end *a, *b;
	struct ibv_wc wc;

	need_shm0();
	a = connected_pair((struct shape){ .channel = true });
	b = a->peer;
	wr = request(a, IBV_WR_SEND, 0, 0, 100);
	post_receive(b, recv = receive_for(wr, b, 0));
	if (!variant("unpolled"))
		CHECK(!poll_one(b->recv_cq, &wc));
	post(a, wr);
	model(a, wr, recv);
	OK(ibv_req_notify_cq(b->recv_cq, variant("solicited")));
	CHECK_EQ(readable_within(b->channel->fd, QUIET_MS), variant("polled"));
	expect_arrival(b, recv, wr);
}

/* As mckey's sender does. The receiver needs no free descriptor to be sent to. */
CASE(first_datagram_outlives_its_qp, "ud-2p")
{
	struct ibv_send_wr *wr;
	struct ibv_recv_wr *recv;
	struct rlimit files;
	struct end *a;

	need_shm0();
	a = connected_pair((struct shape){});
	wr = request(a, IBV_WR_SEND, 0, 0, 64);
	post_receive(a->peer, recv = receive_for(wr, a->peer, 0));
	OK(getrlimit(RLIMIT_NOFILE, &files));
	if (!a->here)
		OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, files.rlim_max }));
	meet();
	post(a, wr);
	model(a, wr, recv);
	if (a->here) {
		release(a->qp);
	} else {
		sleep_ms(QUIET_MS);
		OK(setrlimit(RLIMIT_NOFILE, &files));
	}
	expect_arrival(a->peer, recv, wr);
}

/* Root is kept out too, although the folder's mode means nothing to it. */
CASE(another_user_cannot_join, "root nobody")
{
	enum { NOBODY = 65534 };
	bool first;

	use_private_fabric();
	need_lab();
	first = split_process();
	if (first != variant("nobody"))
		OK(setuid(NOBODY));
	if (first)
		context();
	meet();
	if (!first)
		FAILS_WITH(ibv_open_device(find_device(options.device)), NULL, EACCES);
	meet();
}
