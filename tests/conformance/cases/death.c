/* A peer that dies, stops or loses its key in the middle of a stream. */
#include "fixture/work.h"

static struct end *pair(void)
{
	struct end *a = connected_pair((struct shape){});

	need_ib_transport();
	return a;
}

static void await_first_write(struct end *end)
{
	EVENTUALLY(memcmp(end->buffer, end->shadow, 8));
}

CASE(target_is_killed, "write read", "2p")
{
	struct end *a = new_pair((struct shape){});

	need_ib_transport();
	a->attr.timeout = 15;
	a->attr.retry_cnt = 3;
	connect_pair(a);
	move(a, variant_opcode(), 0, 0, 100);
	if (!a->here)
		pause();
	kill_child();
	expect_failure(a, request(a, variant_opcode(), 200, 200, 100), IBV_WC_RETRY_EXC_ERR);
}

/* Each run picks another moment. Afterwards the word takes an atomic, and all can be destroyed. */
CASE(initiator_is_killed, "write add", "2p-first 2p-second 2p-third 2p-novm")
{
	struct end *a = pair(), *b = a->peer, *looped;
	struct ibv_send_wr *wr = request(b, variant_opcode(), 0, 0, variant("add") ? 8 : b->size);

	if (b->here)
		hammer(b, wr);
	await_first_write(a);
	usleep(now_ms() % 7 * 331);
	kill_child();
	release(a->qp);
	release(a->mr);
	looped = new_end((struct shape){});
	bring_up_to(looped, IBV_QPS_RTS);
	wr = request(looped, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 8);
	aim(wr, (uintptr_t)a->buffer, OWN(ibv_reg_mr(looped->pd, a->buffer, 8, full_access()))->rkey);
	post(looped, wr);
	expect_done(looped, wr, IBV_WC_SUCCESS);
	accept_contents(a);
}

CASE(no_byte_changes_after_deregistration, "2p 2p-novm")
{
	struct end *a = pair(), *b = a->peer;

	if (b->here) {
		hammer(b, request(b, IBV_WR_RDMA_WRITE, 0, 0, b->size));
	} else {
		await_first_write(a);
		release(a->mr);
		refill(a, 0, a->size);
	}
}

CASE(stopped_target_takes_writes, "2p")
{
	struct end *a = pair();
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, 9000);

	move(a, IBV_WR_RDMA_WRITE, 20000, 20000, 8);
	model(a, wr, NULL);
	if (a->here) {
		stop_child();
		post(a, wr);
		expect_done(a, wr, IBV_WC_SUCCESS);
		continue_child();
	}
}
