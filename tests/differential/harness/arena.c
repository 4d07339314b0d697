#include <sys/mman.h>

#include "pretend/provider.h"

#define ARENA ((uint8_t *)0x10000000)
#define ARENA_SIZE (1 << 18)
#define GUARD 32
/* Stands for the context, which is the one address that the library chooses. */
#define THE_CONTEXT 0xc0c0c0c0c0c0c0c0

static struct block {
	const char *label;
	size_t start, size;
} blocks[512], disregarded[64];
static size_t block_count, disregarded_count, used;
static uint64_t before[ARENA_SIZE / 8];

__attribute__((constructor)) static void map_arena(void)
{
	REQUIRE(mmap(ARENA, ARENA_SIZE, PROT_READ | PROT_WRITE,
		     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == ARENA);
}

void clear_arena(void)
{
	block_count = disregarded_count = used = 0;
}

void *allocate(const char *label, size_t size)
{
	size_t start = used + GUARD, end = start + (size + 7) / 8 * 8 + GUARD;

	REQUIRE(end <= ARENA_SIZE && block_count < COUNT(blocks));
	blocks[block_count++] = (struct block){ label, start, size };
	fill(ARENA + used, end - used);
	used = end;
	return ARENA + start;
}

bool in_arena(uintptr_t address)
{
	return address - (uintptr_t)ARENA < ARENA_SIZE;
}

void disregard(void *bytes, size_t size)
{
	REQUIRE(disregarded_count < COUNT(disregarded));
	disregarded[disregarded_count++] = (struct block){ NULL, (uint8_t *)bytes - ARENA, size };
}

void disregard_zeros(void *bytes, const uint8_t *mask, size_t size)
{
	for (size_t at = 0; at < size; at++)
		if (!mask[at])
			disregard((uint8_t *)bytes + at, 1);
}

void remember_arena(void)
{
	memcpy(before, ARENA, used);
}

void print_arena_changes(void)
{
	const uint64_t *after = (void *)ARENA;
	const struct block *block = blocks;

	while (disregarded_count) {
		const struct block *range = &disregarded[--disregarded_count];

		memcpy(ARENA + range->start, (uint8_t *)before + range->start, range->size);
	}
	for (size_t i = 0; i < used / 8; i++) {
		uint64_t word = context && after[i] == (uintptr_t)context ? THE_CONTEXT : after[i];

		if (block + 1 < blocks + block_count && i * 8 == block[1].start - GUARD)
			block++;
		if (after[i] == before[i])
			continue;
		printf("%s%+zd of %zu:", block->label, i * 8 - block->start, block->size);
		print_words(&word, sizeof(word));
	}
}

/* Ends a line with these bytes, in groups of four. */
void print_words(const void *bytes, size_t size)
{
	for (size_t at = 0; at < size; at++) {
		uint8_t byte = ((const uint8_t *)bytes)[at];

		if (at % 4 == 0)
			putchar_unlocked(' ');
		putchar_unlocked("0123456789abcdef"[byte >> 4]);
		putchar_unlocked("0123456789abcdef"[byte & 15]);
	}
	putchar_unlocked('\n');
}
