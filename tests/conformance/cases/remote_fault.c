/* The responder refuses what its keys do not grant, and changes no byte. */
#include "fixture/work.h"

#define OPERATIONS "write read add"
#define LINKS "rc rc-2p"

/* A region in the middle of the buffer, so that the bytes around it are registered too. */
enum { START = 8192, LENGTH = 3000 };

static struct end *pair(void)
{
	struct end *a = new_pair((struct shape){});

	need_ib_transport();
	connect_pair(a);
	return a;
}

static void expect_refusal(struct end *a, ssize_t offset, uint32_t length, uint32_t rkey)
{
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, length);

	aim(wr, (uintptr_t)a->peer->buffer + offset, rkey);
	post_receive(a->peer, receive_for(wr, a->peer, 0));
	expect_failure(a, wr, IBV_WC_REM_ACCESS_ERR);
	expect_state(a->peer, IBV_QPS_ERR);
}

static int right_needed(void)
{
	return variant("write") ? IBV_ACCESS_REMOTE_WRITE :
	       variant("read")	? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
}

/* The low byte of a key is its generation; the rest finds the region. */
CASE(wrong_generation, OPERATIONS " writeimm swap", LINKS)
{
	struct end *a = pair();

	expect_refusal(a, 0, 8, ibv_inc_rkey(a->peer->card.rkey));
}

CASE(unknown_key, "write read", "zero ones")
{
	expect_refusal(pair(), 0, 8, variant("zero") ? 0 : UINT32_MAX);
}

/* All but the last byte are granted, over several packets. */
CASE(one_byte_past, OPERATIONS, LINKS)
{
	struct end *a = pair();
	uint32_t length = variant("add") ? 8 : LENGTH;

	expect_refusal(a, START, length, region(a->peer, START, length - 1, full_access())->rkey);
}

CASE(one_byte_before, OPERATIONS, LINKS)
{
	struct end *a = pair();

	expect_refusal(a, START, 8, region(a->peer, START + 1, LENGTH, full_access())->rkey);
}

/* Address plus length is a small number. */
CASE(range_wraps, "write read")
{
	struct end *a = pair();

	expect_refusal(a, -(uintptr_t)a->peer->buffer - 8, 16, a->peer->card.rkey);
}

CASE(region_lacks_the_right, OPERATIONS, LINKS)
{
	struct end *a = pair();

	expect_refusal(a, START, 8,
		       region(a->peer, START, LENGTH, full_access() & ~right_needed())->rkey);
}

CASE(qp_lacks_the_right, OPERATIONS, LINKS)
{
	struct end *a = new_pair((struct shape){});

	need_ib_transport();
	a->peer->attr.qp_access_flags &= ~right_needed();
	connect_pair(a);
	expect_failure(a, request(a, variant_opcode(), 0, 0, 8), IBV_WC_REM_INV_REQ_ERR);
	expect_state(a->peer, IBV_QPS_ERR);
}

CASE(key_of_another_pd, OPERATIONS, LINKS)
{
	struct end *a = pair(), *b = a->peer;

	if (b->here)
		b->pd = new_pd();
	expect_refusal(a, START, 8, region(b, START, LENGTH, full_access())->rkey);
}

/* The key has just worked, and a new region covers the same bytes. */
CASE(deregistered_key, OPERATIONS, LINKS)
{
	struct end *a = pair(), *b = a->peer;
	struct ibv_mr *mr = region(b, START, LENGTH, full_access());
	struct ibv_send_wr *wr = request(a, variant_opcode(), 100, 0, 8);
	uint32_t rkey = mr->rkey;

	aim(wr, (uintptr_t)b->buffer + START, rkey);
	transfer(a, wr, NULL);
	if (b->here)
		release(mr);
	/* A device that draws the generation at random may repeat it. */
	while (mr = region(b, START, LENGTH, full_access()), mr->rkey == rkey)
		if (b->here)
			release(mr);
	expect_refusal(a, START + 8, 8, rkey);
}

/* UC has no way to tell the requester. */
CASE(wrong_generation_is_dropped, "uc")
{
	struct end *a = pair();
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, 8);

	wr->wr.rdma.rkey = ibv_inc_rkey(wr->wr.rdma.rkey);
	post(a, wr);
	expect_done(a, wr, IBV_WC_SUCCESS);
	expect_quiet(a->peer);
}
