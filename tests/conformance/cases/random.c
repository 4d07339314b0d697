/* Random batches of operations, against the shadows. --seed picks the sequence. */
#include "fixture/random.h"
#include "fixture/vendor.h"
#include "fixture/work.h"

enum { BATCHES = 120, BATCH = 12, SLOT = 4096, SHARED = 8192, PIECE = SLOT / MAX_SGE };

static uint32_t random_length(uint32_t limit)
{
	return 1 + random_below(random_below(2) ? limit : 16);
}

/*
 * Request i has slot i of the local buffer to itself. Remote ranges overlap freely within the
 * first SHARED bytes, which is what tests order.
 */
static struct ibv_send_wr *random_request(struct end *from, int i, bool fence)
{
	size_t slot = SHARED + i * SLOT;
	enum ibv_wr_opcode opcode;
	struct ibv_send_wr *wr;
	int pieces;

	do
		opcode = random_below(IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
	while (!supports(from, opcode));
	if (is_atomic(opcode)) {
		size_t target = 8 * random_below(SHARED / 8);

		wr = request(from, opcode, slot, target, 8);
		if (random_below(2))
			memcpy(&wr->wr.atomic.compare_add, from->peer->shadow + target, 8);
	} else {
		wr = request(from, opcode, 0, random_below(SHARED - SLOT), 0);
		pieces = fetches(opcode) && dut()->attr.max_sge_rd < MAX_SGE ? 1 : MAX_SGE;
		for (pieces = 1 + random_below(pieces); pieces--;) {
			uint32_t length = random_length(PIECE);
			size_t offset = pieces * PIECE + random_below(PIECE - length + 1);

			gather(wr, from, slot + offset, length);
		}
	}
	/* Reads keep their order among themselves, and siw refuses to fence one. */
	wr->send_flags = (i == BATCH - 1 || random_below(2) ? IBV_SEND_SIGNALED : 0) |
			 (fence && opcode != IBV_WR_RDMA_READ ? IBV_SEND_FENCE : 0);
	if (!fetches(opcode) && length_of(wr) <= from->card.cap.max_inline_data && random_below(2))
		wr->send_flags |= IBV_SEND_INLINE;
	return wr;
}

static void run_batch(struct end *from)
{
	struct ibv_send_wr *wr[BATCH];
	struct ibv_recv_wr *recv[BATCH];
	bool fence = false;

	refill(from, SHARED, BATCH * SLOT);
	for (int i = 0; i < BATCH; i++) {
		wr[i] = random_request(from, i, fence);
		/* Without a fence, a read may see the work of a later request. */
		fence = fetches(wr[i]->opcode);
		recv[i] = receive_for(wr[i], from->peer, lands_at_the_poll(length_of(wr[i])) ?
				      SHARED + (uint32_t)i * SLOT : random_below(SHARED - SLOT));
		post_receive(from->peer, recv[i]);
		model(from, wr[i], recv[i]);
	}
	for (int i = 0, first = 0; i < BATCH; i++) {
		if (i + 1 < BATCH && random_below(2)) {
			wr[i]->next = wr[i + 1];
		} else {
			post(from, wr[first]);
			first = i + 1;
		}
	}
	for (int i = 0; i < BATCH; i++) {
		if (wr[i]->send_flags & IBV_SEND_SIGNALED)
			expect_done(from, wr[i], IBV_WC_SUCCESS);
		expect_arrival(from->peer, recv[i], wr[i]);
	}
	verify(from);
	verify(from->peer);
}

CASE(operations, "rc rc-ex-flagged rc-2p rc-2p-novm rc-srq uc")
{
	struct end *a = connected_pair((struct shape){ .size = SHARED + BATCH * SLOT });

	for (int batch = 0; batch < BATCHES; batch++) {
		doing("batch %d of seed %u", batch, options.seed);
		run_batch(batch && random_below(2) ? a->peer : a);
	}
}
