/*
 * A region is the pages that were registered, and not their addresses.
 *
 * Registration caches deregister some time after the munmap, and a late request must not touch the
 * address's new owner meanwhile. An adapter goes on using the old pages. A device that no longer
 * has them may fail the request instead.
 */
#include "fixture/shm.h"
#include "fixture/star.h"
#include "fixture/vendor.h"

#include <malloc.h>
#include <sys/mman.h>

#define WAYS "replaced holed unmapped moved shrunk freed brk"

/* Above the size from which malloc maps a block by itself. The request covers the hole. */
enum { SIZE = 256 << 10, HOLE = SIZE / 2, HOLE_SIZE = 64 << 10, SUCCESSOR = 0x11 };

static void map_at(void *address, size_t length, int placement)
{
	CHECK(mmap(address, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | placement,
		   -1, 0) == address);
}

static uint8_t *allocate(void)
{
	uint8_t *bytes;

	if (variant("freed")) {
		CHECK(mallopt(M_MMAP_THRESHOLD, SIZE / 2) && (bytes = malloc(SIZE)));
	} else if (variant("brk")) {
		/* With room to spare and none given back, malloc leaves the break to the case. */
		CHECK(mallopt(M_MMAP_THRESHOLD, 16 << 20) && mallopt(M_TRIM_THRESHOLD, -1));
		free(*(void *volatile *)scratch(sizeof(void *)) = malloc(8 << 20));
		CHECK(sbrk(-(uintptr_t)sbrk(0) % page_size()) != (void *)-1);
		CHECK((bytes = sbrk(SIZE)) != (void *)-1);
	} else {
		bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		CHECK(bytes != MAP_FAILED);
	}
	return bytes;
}

/* What has become of a region's addresses, and of its pages. */
struct aftermath {
	uint8_t *successor, *old_pages;
	size_t length;
};

/* Takes the pages away in the way that the variant names. */
static struct aftermath give_up(uint8_t *bytes)
{
	struct aftermath after = { .successor = bytes, .length = SIZE };

	if (variant("replaced")) {
		map_at(bytes, SIZE, MAP_FIXED);
	} else if (variant("holed")) {
		map_at(after.successor += HOLE, after.length = HOLE_SIZE, MAP_FIXED);
	} else if (variant("unmapped")) {
		OK(munmap(bytes, SIZE));
		return (struct aftermath){};
	} else if (variant("moved")) {
		after.old_pages = new_pages(SIZE);
		CHECK(mremap(bytes, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, after.old_pages) != MAP_FAILED);
		map_at(bytes, SIZE, MAP_FIXED_NOREPLACE);
	} else if (variant("shrunk")) {
		CHECK(mremap(bytes, SIZE, HOLE, 0) == bytes);
		map_at(after.successor += HOLE, after.length = SIZE - HOLE, MAP_FIXED_NOREPLACE);
	} else if (variant("freed")) {
		free(bytes);
		CHECK((after.successor = malloc(SIZE)));
	} else {
		CHECK(sbrk(-SIZE) == bytes + SIZE && sbrk(SIZE) == bytes);
	}
	if (!variant("freed"))
		CHECK(is_filled(after.successor, after.length, 0));
	memset(after.successor, SUCCESSOR, after.length);
	return after;
}

/* A copy of the end, and of its peer, with a new region for its buffer. */
static struct end *with_new_region(struct end *original)
{
	struct end *end = memcpy(scratch(sizeof(*end)), original, sizeof(*end));

	end->peer = memcpy(scratch(sizeof(*end)), original->peer, sizeof(*end));
	end->peer->peer = end;
	end->shadow = memcpy(new_pages(SIZE), original->shadow, SIZE);
	if (end->here)
		end->buffer = memcpy(allocate(), end->shadow, SIZE);
	share(end->here, &end->buffer, sizeof(end->buffer));
	end->mr = region(end, 0, SIZE, full_access());
	end->card.lkey = end->mr->lkey;
	end->card.rkey = end->mr->rkey;
	if (variant("hot"))
		heat(end);
	return end;
}

/* A failure may leave part of the old pages' bytes behind, but none of their successor's. */
static void accept_old_bytes(struct end *end, size_t offset, const uint8_t *old, size_t length)
{
	for (size_t at = 0; end->here && at < length; at++)
		if (end->buffer[offset + at] == old[at])
			end->shadow[offset + at] = old[at];
}

/* Gives up the region of one end, and then makes the variant's request of `length` bytes. */
static void use_after_giving_up(struct end *a, struct end *loser, uint32_t length)
{
	enum ibv_wr_opcode opcode = variant_opcode();
	struct end *b = a->peer, *other = loser->peer;
	struct ibv_send_wr *wr = request(a, opcode, HOLE, HOLE, at_most(a, opcode, length));
	struct ibv_recv_wr *recv = receive_for(wr, b, HOLE);
	bool acknowledged = a->type == IBV_QPT_RC;
	struct aftermath after = {};
	struct ibv_wc wc = {};

	post_receive(b, recv);
	if (loser->here)
		after = give_up(loser->buffer);
	meet();
	post(a, wr);
	if (a->here)
		wc = await_completion(a->send_cq);
	share(a->here, &wc, sizeof(wc));
	if (!wc.status)
		model(a, wr, recv);
	else if (loser == a ? wc.status != IBV_WC_LOC_PROT_ERR :
			      wc.status != IBV_WC_REM_ACCESS_ERR && wc.status != IBV_WC_REM_OP_ERR)
		FAIL("the request ended with \"%s\"", ibv_wc_status_str(wc.status));
	else if (is_atomic(opcode) && other == b)
		/* The local buffer is needed only for the answer. */
		memcpy(b->shadow + HOLE, b->buffer + HOLE, 8);
	else if (fetches(opcode) == (other == a))
		accept_old_bytes(other, HOLE, loser->shadow + HOLE, length_of(wr));
	if (recv && b->here && (!acknowledged || !wc.status))
		await_completion(b->recv_cq);
	else if (!acknowledged)
		sleep_ms(QUIET_MS);
	verify(other);
	if (after.old_pages && acknowledged && !wc.status)
		CHECK(!memcmp(after.old_pages, loser->shadow, SIZE));
	/* Deregistration must not bring the old pages back either. */
	for (int turn = 0; loser->here && turn < 2; turn++) {
		if (turn)
			release(loser->mr);
		if (after.successor && !is_filled(after.successor, after.length, SUCCESSOR))
			FAIL("the address's new owner was overwritten");
	}
}

static void lose_region(bool local)
{
	struct end *first = new_pair((struct shape){ .size = SIZE }), *loser;

	need_ib_transport();
	need_pinning();
	connect_ends(first);
	loser = with_new_region(local ? first : first->peer);
	use_after_giving_up(local ? loser : loser->peer, loser, variant("short") ? 24 : 50000);
}

CASE(target, WAYS, "write-2p write-2p-hot send-2p send-2p-hot read-2p add-2p")
{
	lose_region(false);
}

CASE(target_on_any_link, "replaced",
     "write write-2p-short send-2p-short writeimm-2p read-2p-hot swap-2p-hot write-uc-2p send-uc-2p "
     "send-ud-2p send-ud-2p-hot send-srq-2p send-xrc-2p write-xrc-2p")
{
	lose_region(false);
}

CASE(target_in_a_sandbox, "replaced freed", "write-2p-noroot write-2p-novm write-2p-nodump write-2p-nouffd")
{
	lose_region(false);
}

CASE(local_buffer, WAYS, "send-2p send-2p-short read-2p write-2p-hot")
{
	lose_region(true);
}

CASE(local_buffer_on_any_link, "replaced unmapped",
     "write write-2p add-2p read-2p-short read-2p-hot write-uc-2p send-xrc-2p send-2p-novm")
{
	lose_region(true);
}

/* The program may use its new pages as soon as mmap returns, though a peer never stopped writing. */
static void replace_under_a_writer(void)
{
	struct star *star = connected_star(1, (struct shape){ .size = SIZE });
	struct end *server = star->server;

	if (star->mine) {
		keep_posting(star, request(star->mine, IBV_WR_RDMA_WRITE, 0, 0, SIZE));
	} else {
		await_success(star, 0);
		map_at(server->buffer, SIZE, MAP_FIXED);
		memset(server->buffer, SUCCESSOR, SIZE);
		sleep_ms(1);
		star->tally->over = true;
	}
	meet();
	if (server->here)
		CHECK(is_filled(server->buffer, SIZE, SUCCESSOR));
}

CASE(replaced_under_a_writer, "rc rc-hot rc-novm")
{
	need_pinning();
	repeat(10, replace_under_a_writer);
}

/*
 * The device has the rights that were registered. Programs protect a buffer to catch their own
 * stray stores, and garbage collectors do so to find dirty pages, while peers go on writing.
 */
static void use_while_protected(bool local)
{
	struct end *a = connected_pair((struct shape){ .size = SIZE }), *b = a->peer;
	struct end *guarded = local ? a : b;
	enum ibv_wr_opcode opcode = variant_opcode();

	need_ib_transport();
	for (uint32_t length = 8; length <= at_most(a, opcode, 32768); length *= 64) {
		if (lands_at_the_poll(length))
			continue;
		struct ibv_send_wr *wr = request(a, opcode, length, HOLE, length);
		struct ibv_recv_wr *recv = receive_for(wr, b, HOLE);

		doing("with %u bytes", length);
		if (guarded->here)
			OK(mprotect(guarded->buffer, SIZE, variant("readonly") ? PROT_READ : PROT_NONE));
		post_receive(b, recv);
		post(a, wr);
		model(a, wr, recv);
		expect_done(a, wr, IBV_WC_SUCCESS);
		if (recv && b->here)
			CHECK_EQ(await_completion(b->recv_cq).status, IBV_WC_SUCCESS);
		meet();
		OK(mprotect(guarded->buffer, SIZE, PROT_READ | PROT_WRITE));
		if (a->type == IBV_QPT_UD)
			memcpy(b->shadow + HOLE, b->buffer + HOLE, GRH_SIZE);
		verify(a);
		verify(b);
	}
}

CASE(protected_target, "readonly none",
     "write write-2p write-2p-hot write-2p-noroot read-2p add-2p send-2p send-2p-hot send-srq-2p "
     "send-ud-2p send-xrc-2p")
{
	use_while_protected(false);
}

CASE(protected_local_buffer, "readonly none", "send-2p write-2p write-2p-hot read-2p read-2p-hot add-2p")
{
	use_while_protected(true);
}

/* A datagram that its sender cannot read uses up no receive. */
CASE(source_of_a_datagram, "replaced unmapped", "ud-2p")
{
	struct end *first = new_pair((struct shape){ .size = SIZE }), *a;
	struct ibv_send_wr *wr;
	struct ibv_recv_wr *recv;
	struct ibv_wc wc = {};

	need_pinning();
	connect_ends(first);
	a = with_new_region(first);
	wr = request(a, IBV_WR_SEND, HOLE, 0, 500);
	post_receive(a->peer, recv = receive_for(wr, a->peer, 0));
	if (a->here) {
		give_up(a->buffer);
		post(a, wr);
		wc = await_completion(a->send_cq);
	}
	share(a->here, &wc, sizeof(wc));
	if (wc.status) {
		CHECK_EQ(wc.status, IBV_WC_LOC_PROT_ERR);
		expect_quiet(a->peer);
		memcpy(a->peer->shadow, a->peer->buffer, GRH_SIZE);
	} else {
		model(a, wr, recv);
		expect_arrival(a->peer, recv, wr);
	}
	verify(a->peer);
}

/* A balloon or an allocator gives back single pages of a large region. */
CASE(pages_between_lost_ones_are_kept, "write read", "small large")
{
	struct end *a = connected_pair((struct shape){ .size = variant("large") ? 1 << 20 : 0 });
	struct end *b = a->peer;
	size_t page = page_size(), last = b->size - page;

	for (size_t at = 0; at <= last; at += last) {
		OK(madvise(b->buffer + at, page, MADV_DONTNEED));
		memset(b->shadow + at, 0, page);
	}
	move(a, variant_opcode(), page, page, last - page);
}
