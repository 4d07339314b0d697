/*
 * A process that is stopped, in a debugger or a frozen container, fails nobody and delays nobody.
 *
 * It is continued only after the others have done what the case asks of them, so a call that waits
 * for it never returns.
 */
#include "fixture/debugger.h"
#include "fixture/fakehca.h"
#include "fixture/random.h"
#include "fixture/shm.h"
#include "fixture/star.h"
#include "fixture/task.h"
#include "fixture/vendor.h"

#include <sys/mman.h>
#include <sys/resource.h>

/* A server may reach a breakpoint between setting up its end and the client's setting up the other. */
CASE(before_first_contact,
     "write-rc read-rc add-rc send-rc send-rc-srq writeimm-uc send-ud send-xrc read-xrc", "2p")
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	enum ibv_wr_opcode opcode = variant_opcode();
	struct ibv_send_wr *wr = request(a, opcode, 0, 0, at_most(a, opcode, 20000));
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);

	need_ib_transport();
	bring_up_to(b, IBV_QPS_RTS);
	post_receive(b, recv);
	model(a, wr, recv);
	if (a->here) {
		stop_child();
		bring_up_to(a, IBV_QPS_RTS);
		if (a->type == IBV_QPT_UD)
			wr->wr.ud.ah = OWN(ibv_create_ah(a->pd, &a->attr.ah_attr));
		post(a, wr);
		expect_done(a, wr, IBV_WC_SUCCESS);
		continue_child();
	}
	meet();
	expect_arrival(b, recv, wr);
	verify(a);
	verify(b);
}

/* A server that pauses keeps its clients for as long as its receives last. */
CASE(receiver_takes_all_that_it_posted, "rc rc-hot rc-srq xrc uc ud ud-srq", "2p")
{
	enum { MESSAGES = 1000, LENGTH = 20, ROOM = GRH_SIZE + LENGTH };
	struct end *a = connected_pair((struct shape){ .depth = MESSAGES }), *b = a->peer;
	struct ibv_send_wr *wr[MESSAGES];
	struct ibv_recv_wr *recv[MESSAGES], *bad;

	need_ib_transport();
	for (int i = 0; i < MESSAGES; i++) {
		wr[i] = request(a, IBV_WR_SEND, LENGTH * i, 0, LENGTH);
		recv[i] = receive_for(wr[i], b, ROOM * i);
		model(a, wr[i], recv[i]);
		if (b->here)
			OK(try_post_receive(b, recv[i], &bad));
	}
	meet();
	if (a->here) {
		stop_child();
		for (int i = 0; i < MESSAGES; i++) {
			post(a, wr[i]);
			expect_done(a, wr[i], IBV_WC_SUCCESS);
		}
		continue_child();
	}
	meet();
	for (int i = 0; i < MESSAGES; i++)
		expect_arrival(b, recv[i], wr[i]);
}

enum { TARGET = 8192 };

static struct ibv_mw *window;

/* Makes the request go through a window of the server's. */
static void aim_at_a_window(struct end *server, struct ibv_send_wr *wr)
{
	uint32_t rkey = 0;

	if (server->here) {
		window = OWN(ibv_alloc_mw(server->pd, IBV_MW_TYPE_1));
		OK(ibv_bind_mw(server->qp, window, &(struct ibv_mw_bind){ 0, IBV_SEND_SIGNALED, {
			server->mr, (uintptr_t)server->buffer, server->size,
			IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC } }));
		CHECK_EQ(await_completion(server->send_cq).status, IBV_WC_SUCCESS);
		rkey = window->rkey;
	}
	share(server->here, &rkey, sizeof(rkey));
	aim(wr, (uintptr_t)server->buffer + TARGET, rkey);
}

static void take_back(void *argument)
{
	struct end *end = argument;

	if (variant("deregister")) {
		release(end->mr);
	} else if (variant("destroy")) {
		release(end->qp);
	} else if (variant("deallocate")) {
		release(window);
	} else if (variant("unbind")) {
		OK(ibv_bind_mw(end->qp, window, &(struct ibv_mw_bind){ 0, IBV_SEND_SIGNALED, { .mr = end->mr } }));
		CHECK_EQ(await_completion(end->send_cq).status, IBV_WC_SUCCESS);
	} else if (variant("forbid")) {
		end->attr.qp_access_flags = 0;
		OK(try_move_to(end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS));
	} else if (variant("replace")) {
		CHECK(mmap(end->buffer, end->size, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == end->buffer);
	} else {
		move_to(end, variant("reset") ? IBV_QPS_RESET : IBV_QPS_ERR);
	}
}

static void take_back_from_a_stopped_requester(void)
{
	struct star *star = connected_star(1, (struct shape){});
	struct end *server = star->server, *client = server->peer;
	enum ibv_wr_opcode opcode = variant_opcode();
	struct ibv_send_wr *wr = request(client, opcode, 0, TARGET, at_most(client, opcode, 200));
	struct ibv_recv_wr *recv = receive_for(wr, server, TARGET);

	if (variant("deallocate") || variant("unbind"))
		aim_at_a_window(server, wr);
	/* A requester that has found no receive would sleep through all the steps. */
	for (uint32_t i = 0; recv && i < server->shape.depth; i++)
		post_receive(server, recv);
	if (client->here) {
		post(client, wr);
		expect_done(client, wr, IBV_WC_SUCCESS);
		await_debugger();
		keep_posting(star, wr);
		release(client->qp);
	} else {
		hold_waiting_child();
		step_at_random(&star->tally->succeeded[0]);
		stop_held_child();
		finish_task(start_task(take_back, server));
		refill(server, 0, server->size);
		star->tally->over = true;
		continue_child();
	}
	verify(server);
}

/* That is how a server gets rid of a client that has stopped answering. It writes nothing later. */
CASE(requester_does_not_delay_teardown, "deregister error reset destroy replace",
     "write-rc write-rc-hot add-rc send-rc send-rc-srq-hot send-ud write-xrc")
{
	if (variant("replace"))
		need_pinning();
	repeat(4, take_back_from_a_stopped_requester);
}

CASE(requester_does_not_delay_revocation, "forbid unbind deallocate", "write-rc add-rc-hot")
{
	repeat(4, take_back_from_a_stopped_requester);
}

/* How many requests a process is stepped through. */
enum { REQUESTS = 3 };

/* Not at every step, or the stepped process would lose each compare-and-swap and get nowhere. */
static bool is_time_to_interfere(void)
{
	return !random_below(10);
}

/* How many of the client's messages the server has received. */
static uint64_t received;

/* Makes the request from the server's own process, while giving the server what it consumes. */
static void compete(struct end *rival, struct ibv_send_wr *wr, struct ibv_recv_wr *recv)
{
	struct end *server = rival->peer;
	struct ibv_recv_wr *bad;

	post(rival, wr);
	expect_done(rival, wr, IBV_WC_SUCCESS);
	for (; recv; received++) {
		struct ibv_wc wc = await_completion(server->recv_cq);

		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		OK(try_post_receive(server, recv, &bad));
		if (wc.byte_len == recv->sg_list->length)
			break;
	}
}

/*
 * A client is taken through its requests one instruction at a time, and meanwhile another QP makes
 * the same request of the same word, SRQ, UD QP or CQ. Each of the client's takes effect once.
 */
CASE(requester_holds_up_no_other,
     "add-rc add-rc-hot swap-xrc write-rc read-rc send-rc-srq send-rc-srq-hot send-xrc send-ud send-ud-srq")
{
	enum { SHORT = 8, LONGER = 16 };
	struct star *star = connected_star(1, (struct shape){});
	enum ibv_wr_opcode opcode = variant_opcode();
	struct end *server = star->server, *rival;
	_Atomic uint64_t *done = &star->tally->succeeded[0];
	uint64_t *word = (uint64_t *)(server->buffer + TARGET), first = *word;
	struct ibv_recv_wr *recv, *bad;
	struct ibv_send_wr *wr;

	if (star->mine) {
		wr = request(star->mine, opcode, 0, TARGET, SHORT);
		if (variant("add"))
			wr->wr.atomic.compare_add = 1;
		meet();
		/* The first request is not stepped through, as it does much that later ones do not. */
		for (; !star->tally->over; ++*done) {
			if (*done == 1)
				await_debugger();
			post(star->mine, wr);
			expect_done(star->mine, wr, IBV_WC_SUCCESS);
		}
		meet();
		return;
	}
	rival = local_client(star);
	wr = request(rival, opcode, 0, TARGET, at_most(rival, opcode, LONGER));
	if (variant("add"))
		wr->wr.atomic.compare_add = 1ull << 32;
	recv = receive_for(wr, server, TARGET);
	for (uint32_t i = 0; recv && i < server->shape.depth; i++)
		OK(try_post_receive(server, recv, &bad));
	meet();
	hold_waiting_child();
	for (int step = 1; step_towards(done, 1 + REQUESTS); step++) {
		doing("at step %d", step);
		if (is_time_to_interfere())
			compete(rival, wr, recv);
	}
	doing("with its other threads stopped too");
	step_at_random(done);
	stop_held_child();
	compete(rival, wr, recv);
	star->tally->over = true;
	continue_child();
	meet();
	compete(rival, wr, recv);
	if (recv)
		CHECK_EQ(received, *done);
	if (variant("add"))
		CHECK_EQ((uint32_t)(*word - first), *done);
}

/* One job may sit in a debugger while another, with which it shares nothing, uses the device. */
CASE(stranger_holds_up_no_atomic)
{
	_Atomic uint64_t *done = shared_memory(sizeof(*done));
	bool is_parent = split_process();
	struct ibv_send_wr *wr;
	struct end *looped;

	need_ib_transport();
	NEED(!is_fakehca(), "fakehca moves no data");
	looped = new_end((struct shape){});
	wr = request(looped, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 0, 8);
	bring_up_to(looped, IBV_QPS_RTS);
	post(looped, wr);
	expect_done(looped, wr, IBV_WC_SUCCESS);
	if (is_parent)
		hold_waiting_child();
	else
		await_debugger();
	while (is_parent ? step_towards(done, REQUESTS) : *done < REQUESTS) {
		if (is_parent && !is_time_to_interfere())
			continue;
		post(looped, wr);
		expect_done(looped, wr, IBV_WC_SUCCESS);
		if (!is_parent)
			++*done;
	}
	if (is_parent)
		release_child();
}

/* Nor does one that is stopped while it opens the device, makes objects, or closes it. */
CASE(stranger_holds_up_no_control_call)
{
	_Atomic bool *over = shared_memory(sizeof(*over));
	bool is_parent = split_process();
	struct ibv_device *device = find_device(options.device);
	enum ibv_qp_type type = is_efa() ? IBV_QPT_UD : IBV_QPT_RC;

	meet();
	for (int round = 0; is_parent ? round < 40 : !*over; round++) {
		struct ibv_context *opened;
		struct ibv_qp_init_attr init;
		struct ibv_pd *pd;
		struct ibv_cq *cq;

		if (is_parent) {
			usleep(random_below(2000));
			stop_child();
		}
		opened = OWN(ibv_open_device(device));
		pd = OWN(ibv_alloc_pd(opened));
		init = small_qp(type, cq = OWN(ibv_create_cq(opened, 1, NULL, NULL, 0)));
		release(OWN(ibv_reg_mr(pd, &init, sizeof(init), 0)));
		release(OWN(ibv_create_qp(pd, &init)));
		release(cq);
		release(pd);
		release(opened);
		if (is_parent)
			continue_child();
	}
	*over = true;
}

/* Where only the receiver can take a datagram, it may be dropped. It holds up no other. */
CASE(receiver_holds_up_no_datagram, "ud", "2p-nodump")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	int64_t start;

	post_receive(b, receive(b, 0, 100));
	if (a->here) {
		stop_child();
		start = now_ms();
		for (int count = 0; count < 8; count++) {
			struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 8);

			post(a, wr);
			expect_done(a, wr, IBV_WC_SUCCESS);
		}
		CHECK(now_ms() - start < 2 * PROMPT_MS);
		continue_child();
	}
	meet();
	accept_contents(b);
}

/* A request that has begun ends before the queue counts as drained. */
CASE(drain_waits_for_the_request_in_progress, "rc", "2p-nodump")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, 8);

	need_shm0();
	model(a, wr, NULL);
	if (a->here) {
		struct ibv_async_event event;

		stop_child();
		post(a, wr);
		a->attr.en_sqd_async_notify = true;
		OK(try_move_to(a, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
		expect_no_event();
		continue_child();
		expect_done(a, wr, IBV_WC_SUCCESS);
		event = expect_event(IBV_EVENT_SQ_DRAINED);
		ibv_ack_async_event(&event);
	}
	meet();
}

/* It finds out that the requester is stopped with no descriptor to do so. */
CASE(requester_delays_no_server_at_its_limit, "rc-2p")
{
	enum { ROUNDS = 5 };
	_Atomic bool *over = shared_memory(sizeof(*over));
	struct end *a = connected_pair((struct shape){ .size = 1 << 20 }), *b = a->peer;
	struct ibv_send_wr *wr = request(b, IBV_WR_RDMA_WRITE, 0, 0, b->size);
	struct ibv_mr *unrelated[ROUNDS];

	for (int round = 0; round < ROUNDS; round++)
		unrelated[round] = region(a, 0, 8, 0);
	model(b, wr, NULL);
	if (a->here) {
		set_limit(RLIMIT_NOFILE, 64);
		while (dup(2) >= 0)
			continue;
		for (int round = 0; round < ROUNDS; round++) {
			sleep_ms(5);
			stop_child();
			release(unrelated[round]);
			continue_child();
		}
		*over = true;
		set_limit(RLIMIT_NOFILE, 1024);
	} else {
		do {
			post(b, wr);
			expect_done(b, wr, IBV_WC_SUCCESS);
		} while (!*over);
	}
	meet();
}
