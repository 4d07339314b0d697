/* Fetch-and-add and compare-and-swap. */
#include "fixture/work.h"

static uint64_t word_at(const struct end *end, size_t offset)
{
	return *(uint64_t *)(end->shadow + offset);
}

CASE(fetch_and_add, RELIABLE_LINKS)
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wrap = request(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 16, 0, 8);

	move(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 8);
	move(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, a->size - 8, 8);
	wrap->wr.atomic.compare_add = 1 - word_at(a->peer, 0);
	transfer(a, wrap, NULL);
	CHECK_EQ(word_at(a->peer, 0), 1);
}

CASE(compare_and_swap, RELIABLE_LINKS)
{
	/* What differs between the operand and the target: a low bit, a high bit, nothing. */
	static const uint64_t differences[] = { 1, 1ull << 63, 0 };
	struct end *a = connected_pair((struct shape){});

	for (size_t i = 0; i < COUNT(differences); i++) {
		struct ibv_send_wr *wr = request(a, IBV_WR_ATOMIC_CMP_AND_SWP, 8 * i, 64, 8);

		wr->wr.atomic.compare_add = word_at(a->peer, 64) ^ differences[i];
		transfer(a, wr, NULL);
		CHECK_EQ(word_at(a->peer, 64) == wr->wr.atomic.swap, !differences[i]);
	}
}

/* A provider may refuse it at once; otherwise the responder does. */
CASE(misaligned, "add swap", "rc rc-ex rc-2p")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 4, 8), *bad;
	int error = a->here ? try_post(a, wr, &bad) : 0;

	if (error)
		CHECK_EQ(error, EINVAL);
	else
		expect_done(a, wr, IBV_WC_REM_INV_REQ_ERR);
}

/*
 * Both processes add 1 to the same word, one through the pair and the other through a QP connected
 * to itself. If the additions exclude each other, each fetches rising values and none is lost.
 */
CASE(exclusion, "2p")
{
	enum { ROUNDS = 1000, BATCH = 10, RESULTS = 64 };
	struct end *a = connected_pair((struct shape){}), *b = a->peer, *adder = a;
	struct ibv_send_wr *wr = request(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 8);
	uint64_t first = word_at(b, 0), least = 0;

	if (b->here) {
		adder = new_end((struct shape){});
		bring_up_to(adder, IBV_QPS_RTS);
		aim(wr, (uintptr_t)b->buffer,
		    OWN(ibv_reg_mr(adder->pd, b->buffer, 8, full_access()))->rkey);
	}
	wr->wr.atomic.compare_add = 1;
	meet();
	for (int round = 0; round < ROUNDS; round += BATCH) {
		uint64_t *fetched = (uint64_t *)(adder->buffer + RESULTS);

		for (int i = 0; i < BATCH; i++) {
			*wr->sg_list = (struct ibv_sge){ (uintptr_t)&fetched[i], 8, adder->card.lkey };
			post(adder, wr);
		}
		for (int i = 0; i < BATCH; i++) {
			expect_done(adder, wr, IBV_WC_SUCCESS);
			CHECK(fetched[i] - first >= least && fetched[i] - first < 2 * ROUNDS);
			least = fetched[i] - first + 1;
		}
	}
	refill(a, RESULTS, 8 * BATCH);
	*(uint64_t *)b->shadow += 2 * ROUNDS;
	meet();
}
