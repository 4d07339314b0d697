/* Many processes that want the same thing are served in turn, and none fails for the others' sake. */
#include "fixture/fakehca.h"
#include "fixture/star.h"

#include <sched.h>

enum { CLIENTS = 16, TARGET = 8192 };

static uint64_t total(const struct star *star)
{
	uint64_t sum = 0;

	for (int i = 0; i < star->count; i++)
		sum += star->tally->succeeded[i];
	return sum;
}

static bool all_have_had(const struct star *star, uint64_t turns)
{
	CHECK_EQ(star->tally->failed, 0);
	for (int i = 0; i < star->count; i++)
		if (star->tally->succeeded[i] < turns)
			return false;
	return true;
}

/* Sequencers, distributed locks and MPI_Fetch_and_op all aim many clients at one counter. */
CASE(atomics_on_one_word, "rc rc-hot rc-novm xrc")
{
	struct star *star = connected_star(CLIENTS, (struct shape){});
	uint64_t *counter = (uint64_t *)(star->server->buffer + TARGET), first = *counter;

	meet_all();
	if (star->mine) {
		struct ibv_send_wr *wr = request(star->mine, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, TARGET, 8);

		wr->wr.atomic.compare_add = 1;
		keep_posting(star, wr);
	} else {
		sleep_ms(RACE_MS);
		EVENTUALLY(all_have_had(star, 20));
		star->tally->over = true;
	}
	meet_all();
	/* Each client may have left one behind that it did not wait for. */
	if (!star->mine)
		CHECK(*counter - first - total(star) <= CLIENTS);
}

CASE(sends_to_one_srq, "rc-srq xrc xrc-hot")
{
	enum { EACH = 15, LENGTH = 9000 };
	struct star *star = connected_star(CLIENTS, (struct shape){ .depth = CLIENTS * EACH });
	struct end *server = star->server, *me = star->mine;
	struct ibv_recv_wr *recv = receive(server, TARGET, LENGTH), *bad;
	struct ibv_send_wr *wr = request(server->peer, IBV_WR_SEND, 0, 0, LENGTH);

	for (int round = 0; round < 10; round++) {
		for (int i = 0; !me && i < CLIENTS * EACH; i++)
			OK(try_post_receive(server, recv, &bad));
		meet_all();
		for (int i = 0; me && i < EACH; i++)
			post(me, wr);
		for (int i = 0; me && i < EACH; i++)
			expect_done(me, wr, IBV_WC_SUCCESS);
		for (int i = 0; !me && i < CLIENTS * EACH; i++)
			CHECK_EQ(await_completion(server->recv_cq).status, IBV_WC_SUCCESS);
	}
	meet_all();
}

/*
 * In an oversubscribed job, the last ranks to start greet others that already poll without a pause.
 * UD may lose datagrams, but within one host a device loses none this way.
 */
CASE(first_datagrams_on_one_processor, "ud")
{
	enum { RANKS = 64, LENGTH = 8 };
	struct greetings {
		_Atomic uint32_t qp_num[RANKS], received;
	} *all = shared_memory(sizeof(*all));
	int rank = split_processes(RANKS);
	struct ibv_recv_wr *bad;
	struct ibv_send_wr *wr;
	struct ibv_wc wc;
	cpu_set_t first;
	struct end *end;

	need_ib_transport();
	NEED(!is_fakehca(), "fakehca moves no data");
	end = new_end((struct shape){ .depth = RANKS });
	bring_up_to(end, IBV_QPS_RTS);
	end->ah = OWN(ibv_create_ah(end->pd, &end->attr.ah_attr));
	wr = request(end, IBV_WR_SEND, 1000, 0, LENGTH);
	if (rank == PARENT) {
		meet_all();
		for (int i = 0; i < RANKS; i++) {
			wr->wr.ud.remote_qpn = all->qp_num[i];
			post(end, wr);
			expect_done(end, wr, IBV_WC_SUCCESS);
		}
		EVENTUALLY(all->received == RANKS);
		return;
	}
	OK(sched_getaffinity(0, sizeof(first), &first));
	for (int cpu = CPU_SETSIZE - 1; CPU_COUNT(&first) > 1; cpu--)
		CPU_CLR(cpu, &first);
	OK(sched_setaffinity(0, sizeof(first), &first));
	OK(try_post_receive(end, receive_for(wr, end, 0), &bad));
	all->qp_num[rank] = end->card.qp_num;
	meet_all();
	while (!poll_one(end->recv_cq, &wc))
		continue;
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	all->received++;
}
