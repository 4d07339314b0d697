/* When a message's bytes reach memory, and that nothing puts older ones back. */
#include "fixture/star.h"
#include "fixture/vendor.h"

#include <sched.h>

#define LINKS "rc rc-2p rc-2p-hot rc-2p-novm rc-srq-2p xrc-2p uc-2p ud-2p ud-srq-2p"

static const uint32_t lengths[] = { 8, 64, 1000, 4096, 30000 };

/* Sends a message of each length, and returns once all have completed. The receiver never polls. */
static void send_unpolled(struct end *a)
{
	struct end *b = a->peer;
	size_t offset = 0;

	need_ib_transport();
	for (size_t i = 0; i < COUNT(lengths); i++) {
		struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, at_most(a, IBV_WR_SEND, lengths[i]));
		struct ibv_recv_wr *recv = receive_for(wr, b, offset);
		size_t payload = offset + recv->sg_list->length - length_of(wr);

		if (lands_at_the_poll(length_of(wr)))
			continue;
		doing("with %u bytes", length_of(wr));
		post_receive(b, recv);
		post(a, wr);
		model(a, wr, recv);
		expect_done(a, wr, IBV_WC_SUCCESS);
		meet();
		/* Without acknowledgements, a completion does not say that the data has landed. */
		if (b->here && a->type != IBV_QPT_RC)
			EVENTUALLY(!memcmp(b->buffer + payload, a->shadow, length_of(wr)));
		memcpy(b->shadow + offset, b->buffer + offset, payload - offset);
		verify(b);
		offset += recv->sg_list->length;
	}
}

/* Programs watch the buffer itself, or read it after tearing the connection down. */
CASE(completed_send_is_in_place, LINKS)
{
	send_unpolled(connected_pair((struct shape){}));
}

/* A program that learns by other means that its peer has finished may reuse its buffers unpolled. */
CASE(send_is_not_written_again, "poll error reset deregister destroy", "rc-2p rc-2p-hot rc-srq-2p ud-2p")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_wc wc;

	send_unpolled(a);
	refill(b, 0, b->size);
	if (variant("error") || variant("reset"))
		move_to(b, variant("error") ? IBV_QPS_ERR : IBV_QPS_RESET);
	else if (b->here && !variant("poll"))
		release(variant("destroy") ? (void *)b->qp : b->mr);
	while (b->here && poll_one(b->recv_cq, &wc))
		continue;
}

/*
 * A lock is taken with an atomic and released with a plain write, and a release that is undone
 * leaves it held for ever. The adder changes only the low half, so the high one is the last written.
 */
CASE(atomic_undoes_no_write, "rc rc-hot rc-novm xrc")
{
	struct star *star = connected_star(2, (struct shape){});
	struct end *me = star->mine;
	size_t word = star->server->size / 2;

	if (star->rank == 0) {
		struct ibv_send_wr *add = request(me, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, word, 8);

		add->wr.atomic.compare_add = 1;
		keep_posting(star, add);
	} else if (me) {
		struct ibv_send_wr *write = request(me, IBV_WR_RDMA_WRITE, 0, word, 8);
		struct ibv_send_wr *read = request(me, IBV_WR_RDMA_READ, 8, word, 8);
		uint64_t *values = (uint64_t *)me->buffer, count = 0;

		await_success(star, 0);
		RACING {
			values[0] = ++count << 32;
			post(me, write);
			expect_done(me, write, IBV_WC_SUCCESS);
			post(me, read);
			expect_done(me, read, IBV_WC_SUCCESS);
			CHECK_EQ(values[1] >> 32, count);
		}
		star->tally->over = true;
	}
	meet_all();
	CHECK_EQ(star->tally->failed, 0);
}

static void await_byte(const volatile uint8_t *byte, uint8_t value)
{
	for (int spins = 0; __atomic_load_n(byte, __ATOMIC_ACQUIRE) != value; spins++)
		if (spins > 20000)
			sched_yield();
}

/*
 * The specification leaves this open, but adapters do it unless relaxed ordering is asked for. MPI's
 * eager paths and ib_write_lat poll that byte to learn that a message has come.
 */
CASE(last_byte_lands_last, "rc rc-hot rc-novm uc")
{
	enum { GO = 1, END, FILL = 0xee };
	static const uint32_t sizes[] = { 96, 200, 256, 520, 1000, 1024, 2048, 3000, 4096, 8192, 30001 };
	volatile uint8_t *turn = shared_memory(1);
	struct star *star = connected_star(1, (struct shape){});
	struct end *me = star->mine, *server = star->server;
	struct ibv_send_wr *wr = request(server->peer, IBV_WR_RDMA_WRITE, 0, 0, 1);
	int64_t end = now_ms() + RACE_MS;

	NEED(!is_kernel_device() || ibv_query_qp_data_in_order((me ?: server)->qp, IBV_WR_RDMA_WRITE, 0),
	     "the device promises no order");
	memset(server->peer->buffer, FILL, server->size);
	for (size_t round = 0; *turn != END; round++) {
		uint32_t length = sizes[round % COUNT(sizes)];
		uint8_t *bytes = server->buffer + round / COUNT(sizes) % 4 * 24;

		if (me) {
			while (!*turn)
				sched_yield();
			if (!__sync_bool_compare_and_swap(turn, GO, 0))
				break;
			wr->sg_list->length = length;
			aim(wr, (uintptr_t)bytes, server->card.rkey);
			post(me, wr);
			expect_done(me, wr, IBV_WC_SUCCESS);
			continue;
		}
		memset(bytes, 0, length);
		__atomic_store_n(turn, GO, __ATOMIC_SEQ_CST);
		await_byte(bytes + length - 1, FILL);
		/* From the end, so as to look before a late cache line lands. */
		for (int at = length - 2; at >= 0; at -= 64)
			if (((volatile uint8_t *)bytes)[at] != FILL)
				FAIL("the last byte came before an earlier one");
		if (now_ms() > end)
			*turn = END;
	}
	meet();
}
