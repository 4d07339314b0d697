/* Stray stores into shm0's shared state may fail requests, and must do no other harm. */
#include "fixture/random.h"
#include "fixture/shm.h"
#include "fixture/work.h"

#include <ftw.h>
#include <sys/mman.h>

/* Only the middle of each buffer is registered. */
enum { SIZE = 256 << 10, START = 96 << 10, LENGTH = 64 << 10, ROUNDS = 100, STEPS = 6 };

static struct tally {
	_Atomic unsigned int succeeded, failed;
} *tally;

static const char *fabric;

/* The words of the segments' cache lines that hold anything. */
static uint32_t *words[1 << 16];
static size_t word_count;

static void note_used_lines(uint8_t *theirs, size_t length)
{
	/* A second mapping of the same pages, since the library may drop its own. */
	uint8_t *start = mremap(theirs, 0, length, MREMAP_MAYMOVE);
	static const uint8_t zeros[64];
	size_t page = page_size();
	uint8_t *resident = malloc(length / page);

	CHECK(start != MAP_FAILED);
	OK(mincore(start, length, resident));
	for (size_t at = 0; at < length; at += resident[at / page] & 1 ? sizeof(zeros) : page) {
		if (!(resident[at / page] & 1) || !memcmp(start + at, zeros, sizeof(zeros)))
			continue;
		for (size_t word = 0; word < sizeof(zeros) / 4 && word_count < COUNT(words); word++)
			words[word_count++] = (uint32_t *)(start + at) + word;
	}
	free(resident);
}

/* Before any message has filled a buffer, so that nearly all that is found is bookkeeping. */
static void find_words(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	struct { void *start, *end; } found[64], *next = found;
	char line[512];

	CHECK(maps);
	while (next < found + COUNT(found) && fgets(line, sizeof(line), maps))
		if (strstr(line, fabric) && strstr(line, " rw-s "))
			next += sscanf(line, "%p-%p", &next->start, &next->end) == 2;
	fclose(maps);
	while (next-- > found)
		note_used_lines(next->start, next->end - next->start);
	CHECK(word_count);
}

static void scribble(void)
{
	uint32_t *word = words[random_below(word_count)];
	const uint32_t values[] = {
		0, ~0u, random_word(), *word ^ 1u << random_below(32), *word + 1, *word - 1,
		*words[random_below(word_count)],
	};

	*word = values[random_below(COUNT(values))];
}

static void poll_both(struct end *end)
{
	struct ibv_wc wc;

	for (int i = 0; end->here && i < 64; i++) {
		int found = ibv_poll_cq(i % 2 ? end->send_cq : end->recv_cq, 1, &wc);

		tally->succeeded += found > 0 && !wc.status;
		tally->failed += found < 0 || (found && wc.status);
	}
}

/* Posts a request of each kind. Any of them may be refused. */
static void post_some(struct end *from, uint32_t longest)
{
	struct ibv_recv_wr *bad_recv;
	struct ibv_send_wr *bad;

	FOR_EACH_OPCODE(opcode, from) {
		uint32_t length = 1 + random_below(longest >> random_below(3) * 4 ?: 1);
		/* Against the region's end, where one byte too many shows. */
		uint32_t room = length + (from->type == IBV_QPT_UD ? GRH_SIZE : 0);
		size_t target = START + LENGTH - room;
		struct ibv_send_wr *wr = request(from, opcode, START, target, length);

		if (from->peer->here && consumes_receive(opcode))
			try_post_receive(from->peer, receive(from->peer, target, room), &bad_recv);
		meet();
		if (from->here)
			try_post(from, wr, &bad);
	}
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	(void)status, (void)kind, (void)place;
	remove(path);
	return 0;
}

/* The last round's peer may still be dying, and would keep its spoiled fabric in use. */
static struct end *pair_on_a_new_fabric(void)
{
	nftw(fabric, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
	return connected_pair((struct shape){ .size = SIZE });
}

static void one_round(void)
{
	struct end *a = pair_on_a_new_fabric(), *ends[] = { a, a->peer };
	uint32_t longest = a->type == IBV_QPT_UD ? 1024 : 30000;
	struct ibv_mr *middles[2];

	for (int i = 0; i < 2; i++) {
		middles[i] = region(ends[i], START, LENGTH, full_access());
		if (ends[i]->here)
			release(ends[i]->mr);
		ends[i]->card.lkey = middles[i]->lkey;
		ends[i]->card.rkey = middles[i]->rkey;
	}
	for (int i = 0; i < 2; i++)
		post_some(ends[i], 40);
	meet();
	find_words();
	for (int step = 0; step < STEPS; step++) {
		for (int stores = 0; stores < 1 << step; stores++)
			scribble();
		post_some(ends[step % 2], longest);
		poll_both(a);
		poll_both(a->peer);
	}
	/* Whatever the regions hold now is accepted, and all around them is checked. */
	for (int i = 0; i < 2; i++) {
		if (ends[i]->here)
			release(middles[i]);
		memcpy(ends[i]->shadow + START, ends[i]->buffer + START, LENGTH);
		verify(ends[i]);
	}
}

CASE(writes_only_to_regions, "rc rc-srq uc ud", "2p")
{
	fabric = use_private_fabric();
	tally = shared_memory(sizeof(*tally));
	repeat(ROUNDS, one_round);
	CHECK(tally->succeeded > ROUNDS && tally->failed > ROUNDS / 10);
}
