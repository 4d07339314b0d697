/* shm0's direct mode, in which peers map a region's pages. */
#include "fixture/newer.h"
#include "fixture/shm.h"
#include "fixture/task.h"
#include "fixture/work.h"

#include <sys/mman.h>
#include <sys/wait.h>

/* Room for whole pages of any size in use. */
enum { SIZE = 256 << 10 };

static struct end *pair_with(const char *setting)
{
	need_shm0();
	OK(setting ? setenv("IBVRS_SHM_DIRECT", setting, true) : unsetenv("IBVRS_SHM_DIRECT"));
	return connected_pair((struct shape){ .size = SIZE });
}

/* Memory of the second end's outside its buffer, which the first knows by `card`. */
struct extra {
	uint8_t *bytes;
	struct ibv_mr *mr;
	struct {
		uint64_t address;
		uint32_t rkey;
	} card;
};

static struct extra offer(struct end *b, uint8_t *bytes, size_t length)
{
	struct extra extra = { .bytes = bytes };

	if (b->here) {
		extra.mr = OWN(ibv_reg_mr(b->pd, bytes, length, full_access()));
		extra.card.address = (uintptr_t)bytes;
		extra.card.rkey = extra.mr->rkey;
	}
	share(b->here, &extra.card, sizeof(extra.card));
	return extra;
}

/* Writes the start of the first end's buffer there. Both ends' shadows know those bytes. */
static void write_to(struct end *a, const struct extra *extra, uint32_t length)
{
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, length);

	aim(wr, extra->card.address, extra->card.rkey);
	meet();
	post(a, wr);
	expect_done(a, wr, IBV_WC_SUCCESS);
	meet();
}

/* A copy of each page would cost more than a few requests gain. Small regions may be shared ahead. */
CASE(memory_that_is_used_once_stays_private, "rc rc-2p")
{
	struct end *a;

	need_shm0();
	OK(unsetenv("IBVRS_SHM_DIRECT"));
	a = connected_pair((struct shape){ .size = 4 * SIZE });
	move(a, IBV_WR_RDMA_WRITE, 0, 0, a->size);
	expect_quiet(a);
	CHECK(!is_shared(a->buffer + SIZE / 2) && !is_shared(a->peer->buffer + SIZE / 2));
}

CASE(memory_stays_private_if_told_to, "rc-2p")
{
	struct end *a = pair_with("0");
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, SIZE);

	model(a, wr, NULL);
	RACING {
		post(a, wr);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
	CHECK(!is_shared(a->peer->buffer + SIZE / 2));
}

/* The move takes place under the requests that cause it, and loses none of them. */
CASE(memory_is_shared_under_traffic, "rc-2p rc-2p-noroot rc-2p-nodump")
{
	enum { WORDS = 512 };
	struct end *a = pair_with(NULL), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 8);
	uint64_t *ours = (uint64_t *)(b->buffer + SIZE / 2) + WORDS;
	uint64_t *expected = (uint64_t *)(b->shadow + SIZE / 2) + WORDS;
	int64_t deadline = now_ms() + WAIT_MS;

	for (bool shared = false; !shared; share(b->here, &shared, sizeof(shared))) {
		CHECK(now_ms() < deadline);
		for (int i = 0; i < WORDS; i++) {
			aim(wr, (uintptr_t)b->buffer + SIZE / 2 + 8 * i, b->card.rkey);
			post(a, wr);
			model(a, wr, NULL);
			expect_done(a, wr, IBV_WC_SUCCESS);
			ours[i]++;
			expected[i]++;
		}
		meet();
		shared = b->here && is_shared(ours);
	}
}

/* Whatever a program does with private memory has the same effect once that is shared. */
CASE(shared_memory_acts_as_private, "grown discarded forked", "hot hot-noroot")
{
	struct end *a = pair_with(NULL), *b = a->peer;
	uint8_t *moved = new_pages(2 * SIZE);
	pid_t child;
	int status;

	if (variant("grown")) {
		CHECK(mremap(b->buffer, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, moved) == moved);
		CHECK(!memcmp(moved, b->shadow, SIZE) && is_filled(moved + SIZE, SIZE, 0));
		CHECK(mremap(moved, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, b->buffer) == b->buffer);
	} else if (variant("discarded")) {
		OK(madvise(b->buffer, SIZE, MADV_DONTNEED));
		memset(b->shadow, 0, SIZE);
	} else {
		CHECK((child = fork()) >= 0);
		if (!child) {
			status = memcmp(b->buffer, b->shadow, SIZE);
			memset(b->buffer, 1, SIZE);
			_exit(!!status);
		}
		CHECK(waitpid(child, &status, 0) == child && !status);
		move(a, IBV_WR_RDMA_WRITE, 0, 0, SIZE / 2);
	}
}

CASE(allocated_buffer_is_always_shared, "rc rc-2p")
{
	struct end *a = pair_with("0"), *b = a->peer;
	LOOK_UP(uint8_t *, ibv_alloc_buf, "IBVERBS_1.17", struct ibv_pd *, size_t, void **);
	LOOK_UP(void, ibv_free_buf, "IBVERBS_1.17", void *);
	void *handle;
	struct extra extra = offer(b, b->here ? ibv_alloc_buf(b->pd, 5000, &handle) + 3 : NULL, 4997);

	write_to(a, &extra, 4997);
	if (b->here) {
		CHECK(is_shared(extra.bytes) && !memcmp(extra.bytes, a->shadow, 4997));
		release(extra.mr);
		ibv_free_buf(handle);
	}
}

CASE(write_spans_shared_and_private_pages, "rc rc-2p")
{
	struct end *a = pair_with("1"), *b = a->peer;
	uint8_t *pages = new_pages(SIZE);
	struct extra extra = offer(b, pages + 100, SIZE - 200);

	write_to(a, &extra, SIZE - 200);
	if (b->here) {
		CHECK(!is_shared(pages) && is_shared(pages + SIZE / 2) && !is_shared(pages + SIZE - 1));
		release(extra.mr);
		CHECK(!is_shared(pages + SIZE / 2) && !memcmp(extra.bytes, a->shadow, SIZE - 200));
		CHECK(is_filled(pages, 100, 0) && is_filled(pages + SIZE - 100, 100, 0));
		OK(madvise(pages, SIZE, MADV_DONTNEED));
		CHECK(is_filled(pages, SIZE, 0));
	}
}

CASE(overlapping_region_outlives_the_first, "rc rc-2p")
{
	struct end *a = pair_with("1"), *b = a->peer;
	uint8_t *pages = new_pages(SIZE);
	struct extra whole = offer(b, pages, SIZE), half = offer(b, pages + SIZE / 2, SIZE / 2);

	if (b->here)
		release(whole.mr);
	write_to(a, &half, SIZE / 2);
	if (b->here)
		CHECK(!is_shared(pages) && is_shared(half.bytes) && !memcmp(half.bytes, a->shadow, SIZE / 2));
}

/* Only a peer that maps the pages can miss the new ones, so this shows that it does. */
CASE(old_key_does_not_reach_a_new_mapping, "2p")
{
	struct end *a = pair_with("1"), *b = a->peer;
	uint8_t *pages = new_pages(SIZE);
	struct extra old = offer(b, pages, SIZE), new;

	CHECK(mmap(pages, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == pages);
	write_to(a, &old, SIZE);
	CHECK(is_filled(pages, SIZE, 0));
	new = offer(b, pages, SIZE);
	write_to(a, &new, SIZE);
	if (b->here) {
		release(old.mr);
		CHECK(!memcmp(pages, a->shadow, SIZE));
	}
}

CASE(forked_child_has_its_own_copy, "rc rc-2p")
{
	struct end *a = pair_with("1"), *b = a->peer;
	struct extra extra = offer(b, new_pages(SIZE), SIZE);
	int gate[2], status;
	pid_t child = -1;

	OK(pipe(gate));
	if (b->here && !(child = fork())) {
		bool as_at_the_fork = read(gate[0], &status, 1) == 1 && is_filled(extra.bytes, SIZE, 0);

		memset(extra.bytes, 1, SIZE);
		execlp(as_at_the_fork ? "true" : "false", "verdict", NULL);
		_exit(2);
	}
	write_to(a, &extra, SIZE);
	if (b->here) {
		CHECK(child > 0 && write(gate[1], "", 1) == 1 && waitpid(child, &status, 0) == child);
		CHECK_EQ(status, 0);
		CHECK(is_shared(extra.bytes) && !memcmp(extra.bytes, a->shadow, SIZE));
	}
	OK(close(gate[0]) || close(gate[1]));
}

struct counter {
	_Atomic uint64_t *word;
	_Atomic bool stop;
	uint64_t count;
};

static void count(void *argument)
{
	struct counter *counter = argument;

	while (!counter->stop) {
		++*counter->word;
		if (++counter->count % 1024 == 0)
			usleep(1);
	}
}

/* The first region is remapped before the thread starts, and the later ones if it can be frozen. */
CASE(thread_loses_no_store)
{
	struct end *a = pair_with("1"), *b = a->peer;
	uint8_t *pages = new_pages(SIZE);
	struct extra extra = offer(b, pages, SIZE);
	struct counter counter = { .word = (void *)(pages + SIZE / 2) };
	struct task *task = start_task(count, &counter);

	CHECK(is_shared(pages));
	for (int round = 0; round < 20; round++) {
		release(extra.mr);
		extra = offer(b, pages, SIZE);
		write_to(a, &extra, 1000);
	}
	counter.stop = true;
	finish_task(task);
	CHECK_EQ(*counter.word, counter.count);
	CHECK(!memcmp(pages, a->shadow, 1000));
}

CASE(atomics_from_both_paths_add_up, "rc rc-2p")
{
	struct end *a = pair_with("1"), *b = a->peer;
	uint64_t *words = new_pages(SIZE);
	struct extra views[] = { offer(b, (void *)words, SIZE), offer(b, (void *)words, 8) };

	for (int round = 0; round < 100; round++) {
		struct ibv_send_wr *wr = request(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 8);

		aim(wr, views[round % 2].card.address, views[round % 2].card.rkey);
		wr->wr.atomic.compare_add = 1;
		post(a, wr);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
	memcpy(a->shadow, &(uint64_t){ 99 }, 8);
	meet();
	if (b->here)
		CHECK_EQ(words[0], 100);
}
