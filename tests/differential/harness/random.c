#include "harness/case.h"

/* The state of jrand48, which POSIX fixes. */
struct stream {
	unsigned short state[3];
};
static struct stream drawn;
static uint64_t trial_seed;

static uint64_t stir(uint64_t seed, uint64_t value)
{
	seed = (seed ^ value) * 0x9e3779b97f4a7c15;
	return seed ^ seed >> 29;
}

static struct stream stream_for(uint64_t key)
{
	uint64_t seed = stir(trial_seed, key);

	return (struct stream){ { seed >> 16, seed >> 32, seed >> 48 } };
}

static void fill_from(struct stream *stream, uint8_t *bytes, size_t size)
{
	for (size_t at = 0; at < size; at += 4) {
		uint32_t word = jrand48(stream->state);

		memcpy(bytes + at, &word, size - at < 4 ? size - at : 4);
	}
}

void start_trial_numbers(uint64_t seed, const char *name, unsigned int trial)
{
	while (*name)
		seed = stir(seed, *name++);
	trial_seed = stir(seed, trial);
	drawn = stream_for(UINT64_MAX);
}

uint32_t any32(void)
{
	return jrand48(drawn.state);
}

uint64_t any64(void)
{
	return (uint64_t)any32() << 32 | any32();
}

uint32_t below(uint32_t limit)
{
	return (uint64_t)any32() * limit >> 32;
}

bool one_in(uint32_t odds)
{
	return !below(odds);
}

void fill(void *bytes, size_t size)
{
	fill_from(&drawn, bytes, size);
}

void fill_by_key(void *bytes, size_t size, uint32_t key)
{
	struct stream stream = stream_for(key);

	fill_from(&stream, bytes, size);
}

uint32_t some_of(uint32_t known)
{
	uint32_t above = known ? 1u << (32 - __builtin_clz(known)) : 1;

	return (any32() & known) | (one_in(16) ? above : 0);
}

uint32_t mostly(uint32_t needed)
{
	return one_in(12) ? any32() & needed : needed;
}
