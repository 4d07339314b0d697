/* What a case is written with. Whatever it prints is the transcript that the test compares. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
/* For what the harness itself depends on. */
#define REQUIRE(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
_Noreturn void give_up(const char *file, int line, const char *condition);

struct test_case {
	const char *name;
	void (*body)(void);
	bool bare;
	struct test_case *next;
};
extern const struct test_case *current_case;
void register_case(struct test_case *test);

#define REGISTER(id, function, is_bare)                                                    \
	static void function(void);                                                        \
	__attribute__((constructor)) static void register_##id(void)                       \
	{                                                                                  \
		static struct test_case test = { #id, function, is_bare, NULL };           \
		register_case(&test);                                                      \
	}

/*
 * Declares a case, named after the symbol that it calls. It has a process of its own, where its
 * body runs once for each trial, with other random numbers, another kernel and a new `context`.
 */
#define CASE(id) REGISTER(id, case_##id, false) static void case_##id(void)
/* A case that opens a device itself, if it needs one. */
#define BARE_CASE(id) REGISTER(id, case_##id, true) static void case_##id(void)
/* A case with the body of another, for a symbol that takes the same arguments. */
#define CASE_LIKE(id, other) REGISTER(id, case_##other, false)

/* random.c: numbers that depend only on the seed, the case and the trial. */
void start_trial_numbers(uint64_t seed, const char *name, unsigned int trial);
uint32_t any32(void);
uint64_t any64(void);
uint32_t below(uint32_t limit);
bool one_in(uint32_t odds);
void fill(void *bytes, size_t size);
/* Bytes that depend on `key`, and not on what was drawn before. */
void fill_by_key(void *bytes, size_t size, uint32_t key);
/* Some of the bits of `known`, and now and then the one above them. */
uint32_t some_of(uint32_t known);
/* All the bits of `needed`, but now and then only some. */
uint32_t mostly(uint32_t needed);
#define ONE_OF(...) ((int64_t[]){ __VA_ARGS__ })[below(COUNT(((int64_t[]){ __VA_ARGS__ })))]

/*
 * arena.c: memory for arguments, at the same addresses in every run. It starts out random, as do
 * the guard bytes around each block, and every word that a call changes is printed.
 */
void *allocate(const char *label, size_t size);
#define NEW(type) ((struct type *)allocate(#type, sizeof(struct type)))
bool in_arena(uintptr_t address);
void clear_arena(void);
void remember_arena(void);
void print_arena_changes(void);
/* Undoes whatever the next call writes to these bytes. */
void disregard(void *bytes, size_t size);
/* Likewise for the bytes that are zero in `mask`. */
void disregard_zeros(void *bytes, const uint8_t *mask, size_t size);
/* A new struct whose padding may become anything. */
#define PADDED_NEW(type)                                             \
	({                                                           \
		struct type *result = NEW(type), mask;               \
		memset(&mask, 0xff, sizeof(mask));                   \
		__builtin_clear_padding(&mask);                      \
		disregard_zeros(result, (void *)&mask, sizeof(mask)); \
		result;                                              \
	})
void print_words(const void *bytes, size_t size);

/* call.c */
enum returns { AN_ERRNO, A_COUNT, A_POINTER, NOTHING };
/* The function of this name in the private version of RELEASE. */
void *private_symbol(const char *name);
/* Prints what a call asks of the kernel, what it returns, and what it writes. */
intptr_t observe(enum returns returns, void *function, const uintptr_t words[static 10]);
void print_pointer(uintptr_t pointer);

/* Every argument is an integer or a pointer, so one function type serves for all. */
#define WORDS(a, b, c, d, e, f, g, h, i, j, ...)                                              \
	(uintptr_t[]){ (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d),        \
		       (uintptr_t)(e), (uintptr_t)(f), (uintptr_t)(g), (uintptr_t)(h),        \
		       (uintptr_t)(i), (uintptr_t)(j) }
#define PADDED(...) WORDS(__VA_ARGS__)
#define OBSERVE(returns, function, ...) \
	observe(returns, function, PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))
/* Observes the symbol that the case is named after. */
#define CALL_FOR(returns, ...) OBSERVE(returns, private_symbol(current_case->name), __VA_ARGS__)
#define CALL(...) CALL_FOR(AN_ERRNO, __VA_ARGS__)
