/* A list that its own keys do not cover ends in an error, and changes no byte. */
#include "fixture/work.h"

#define FAULTS "generation past before pd deregistered"

enum { START = 8192, LENGTH = 200 };

/* A key that is wrong for LENGTH bytes at START, in the way that the variant names. */
static uint32_t faulty_key(struct end *end)
{
	struct ibv_mr *mr;
	uint32_t lkey;

	if (variant("pd") && end->here)
		end->pd = new_pd();
	mr = region(end, START + variant("before"), LENGTH - variant("past"),
		    variant("readonly") ? 0 : IBV_ACCESS_LOCAL_WRITE);
	lkey = variant("generation") ? ibv_inc_rkey(mr->lkey) : mr->lkey;
	if (variant("deregistered") && end->here)
		release(mr);
	return lkey;
}

static void fail_locally(void)
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, variant_opcode(), START, 0, LENGTH);

	need_ib_transport();
	wr->sg_list->lkey = faulty_key(a);
	post_receive(a->peer, receive_for(wr, a->peer, 0));
	expect_failure(a, wr, IBV_WC_LOC_PROT_ERR);
	expect_quiet(a->peer);
}

CASE(source, "send write", FAULTS)
{
	fail_locally();
}

CASE(destination, "read", FAULTS " readonly")
{
	fail_locally();
}

CASE(second_piece, "send write")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 16);

	need_ib_transport();
	gather(wr, a, a->size - 15, 16);
	post_receive(a->peer, receive_for(wr, a->peer, 0));
	expect_failure(a, wr, IBV_WC_LOC_PROT_ERR);
}

static void fail_at_the_receiver(struct end *a, struct ibv_recv_wr *recv, enum ibv_wc_status there,
				 enum ibv_wc_status here)
{
	need_ib_transport();
	post_receive(a->peer, recv);
	expect_failure(a, request(a, IBV_WR_SEND, 0, 0, LENGTH), here);
	expect_receive_error(a->peer, recv, there);
	expect_state(a->peer, IBV_QPS_ERR);
}

CASE(receive, FAULTS " readonly", "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_recv_wr *recv = receive(a->peer, START, LENGTH);

	recv->sg_list->lkey = faulty_key(a->peer);
	fail_at_the_receiver(a, recv, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
}

CASE(receive_too_short, RELIABLE_LINKS)
{
	struct end *a = connected_pair((struct shape){});

	fail_at_the_receiver(a, receive(a->peer, START, LENGTH - 1), IBV_WC_LOC_LEN_ERR,
			     IBV_WC_REM_INV_REQ_ERR);
}

/* A longer message may fill the receive before it is found too long, but nothing beyond. */
CASE(receive_is_not_overrun, "rc rc-2p rc-srq")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_recv_wr *recv = receive(b, START, 5000);

	post_receive(b, recv);
	post(a, request(a, IBV_WR_SEND, 0, 0, 5001));
	if (b->here)
		CHECK(await_completion(b->recv_cq).status != IBV_WC_SUCCESS);
	memcpy(b->shadow + START, b->buffer + START, 5000);
}
