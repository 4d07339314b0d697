/* Inline data is copied while it is posted, and needs no key. */
#include "fixture/work.h"

/* "flagged" passes IBV_SEND_INLINE to ibv_wr_* as well, which the manual page does not ask for. */
#define LINKS "rc rc-ex rc-ex-flagged rc-2p uc ud"

static void transfer_inline(struct end *a, struct ibv_send_wr *wr)
{
	struct ibv_recv_wr *recv = receive_for(wr, a->peer, 5000);

	wr->send_flags |= IBV_SEND_INLINE;
	for (int i = 0; i < wr->num_sge; i++)
		wr->sg_list[i].lkey = 0xdead;
	post_receive(a->peer, recv);
	post(a, wr);
	model(a, wr, recv);
	refill(a, 0, 4096);
	expect_done(a, wr, IBV_WC_SUCCESS);
	expect_arrival(a->peer, recv, wr);
	verify(a->peer);
}

CASE(one_buffer, LINKS)
{
	struct end *a = connected_pair((struct shape){});
	const uint32_t lengths[] = { 1, 17, a->card.cap.max_inline_data };

	FOR_EACH_OPCODE(opcode, a)
		for (size_t i = 0; i < COUNT(lengths) && !fetches(opcode); i++) {
			doing("%s of %u bytes", opcode_name(opcode), lengths[i]);
			transfer_inline(a, request(a, opcode, 3, 9001, lengths[i]));
		}
}

CASE(two_buffers_send_their_sum, LINKS)
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 3000, 0, 11);

	gather(wr, a, 100, a->card.cap.max_inline_data - 11);
	transfer_inline(a, wr);
}

/* One byte too long, or a list whose pieces each fit alone. */
static void expect_too_long(struct end *a)
{
	uint32_t limit = a->card.cap.max_inline_data;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, limit + variant("single")), *bad;
	int error;

	for (int i = 1; i < MAX_SGE && variant("list"); i++)
		gather(wr, a, 1000 * i, limit);
	wr->send_flags |= IBV_SEND_INLINE;
	error = try_post(a, wr, &bad);
	CHECK(error == EINVAL || error == ENOMEM || error == ENOSPC);
	CHECK(bad == wr);
}

CASE(past_the_limit, "single list", "rc rc-ex-flagged")
{
	struct end *a = connected_pair((struct shape){});

	expect_too_long(a);
	move(a, IBV_WR_SEND, 0, 0, 8);
	expect_quiet(a);
	expect_quiet(a->peer);
}

/* The ring fills with sends that wait for receives, so a copy past a slot would land on one. */
CASE(past_the_limit_spares_the_ring, "list", "rc rc-ex-flagged")
{
	struct end *a = connected_pair((struct shape){ .depth = 4 });
	uint32_t depth = a->card.cap.max_send_wr;
	struct ibv_send_wr **wr = scratch(depth * sizeof(*wr));

	need_ib_transport();
	for (uint32_t i = 0; i < depth; i++) {
		wr[i] = request(a, IBV_WR_SEND, 40 * i, 0, 40);
		wr[i]->send_flags |= IBV_SEND_INLINE;
		post(a, wr[i]);
		expect_too_long(a);
	}
	for (uint32_t i = 0; i < depth; i++)
		receive_late(a, wr[i], 40 * i);
	expect_quiet(a);
}

/* The send waits for a receive, so it goes out again long after its buffer has changed. */
CASE(survives_a_retry, "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 48);
	struct ibv_recv_wr *recv = receive_for(wr, a->peer, 0);

	need_ib_transport();
	wr->send_flags |= IBV_SEND_INLINE;
	post(a, wr);
	model(a, wr, recv);
	refill(a, 0, 48);
	expect_quiet(a->peer);
	post_receive(a->peer, recv);
	expect_done(a, wr, IBV_WC_SUCCESS);
	expect_arrival(a->peer, recv, wr);
}
