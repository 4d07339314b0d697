/* What a case is written with: its declaration, its checks and its clean-up. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))

struct options {
	const char *device;		/* NULL: the first one listed */
	int port;
	int gid_index;			/* negative: choose */
	const char *address;		/* the device's IP address */
	const char *fakehca_module;	/* lets a case unload fakehca and load it again */
	bool speed;			/* only the cases of speed.c run, and otherwise those do not */
	bool lab;			/* the machine is disposable */
	unsigned int seed;
};
extern struct options options;

struct test_case {
	const char *file, *name;
	void (*body)(void);
	const char *variants[2];
	struct test_case *next;
};
void register_case(struct test_case *test);

/*
 * Declares a case, which runs in a process of its own that has not yet called libibverbs.
 *
 * Up to two lists of variants may follow the name, and the case runs once for each combination:
 * CASE(sizes, "send write", "rc uc-ex") in data.c yields data.sizes/send-rc and three more.
 * The words "noioctl", "nonetlink", "novm", "nouffd", "noroot" and "nodump" in a variant take those
 * away first: see sandbox.h.
 */
#define CASE(id, ...)                                                                   \
	static void case_##id(void);                                                    \
	__attribute__((constructor)) static void register_##id(void)                    \
	{                                                                               \
		static struct test_case test = {                                        \
			.file = __FILE__, .name = #id, .body = case_##id,               \
			.variants = { __VA_ARGS__ },                                    \
		};                                                                      \
		register_case(&test);                                                   \
	}                                                                               \
	static void case_##id(void)

/* Whether the running variant holds this word: "uc-ex" holds "uc" and "ex". */
bool variant(const char *word);

/* Says what the case is doing, for the report of a later failure. */
PRINTF(1) void doing(const char *format, ...);
PRINTF(3) _Noreturn void fail_at(const char *file, int line, const char *format, ...);
/*
 * Fails the case, but lets it go on: a device that reports the wrong status must still be shown to
 * leave memory alone. Any other failure is reported in preference.
 */
PRINTF(1) void deviates(const char *format, ...);
/* Adds a figure to the line of a case that passes. */
PRINTF(1) void remark(const char *format, ...);
PRINTF(1) _Noreturn void skip(const char *format, ...);
/* Cleans up and passes, as returning from the case does. */
_Noreturn void finish_case(void);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define NEED(condition, ...) ((condition) ? (void)0 : skip(__VA_ARGS__))
#define CHECK(condition) ((condition) ? (void)0 : FAIL("not true: %s", #condition))

#define CHECK_EQ(got, want)                                                             \
	do {                                                                            \
		long long got_ = (got), want_ = (want);                                 \
		if (got_ != want_)                                                      \
			FAIL("%s is %lld, not %s (%lld)", #got, got_, #want, want_);    \
	} while (0)

#define CHECK_STR(got, want)                                                            \
	do {                                                                            \
		const char *got_ = (got), *want_ = (want);                              \
		if (!got_ || strcmp(got_, want_))                                       \
			FAIL("%s is \"%s\", not \"%s\"", #got, got_ ?: "NULL", want_);  \
	} while (0)

#define CHECK_SAME(got, want) CHECK(!memcmp(&(got), &(want), sizeof(want)))

/* The call returns 0. */
#define OK(call)                                                                        \
	do {                                                                            \
		long long got_ = (call);                                                \
		if (got_)                                                               \
			FAIL("%s returned %lld (errno: %m)", #call, got_);              \
	} while (0)

/* The call returns `failure`, such as NULL or -1, and sets errno to `error`. */
#define FAILS_WITH(call, failure, error)                                                \
	do {                                                                            \
		errno = 0;                                                              \
		if ((call) != (failure))                                                \
			FAIL("%s did not return %s", #call, #failure);                  \
		if (errno != (error))                                                   \
			FAIL("%s set errno to %d (%m), not %s", #call, errno, #error);  \
	} while (0)

/* Runs undo(object) when the case passes or skips, last registered first. It must return 0. */
void defer(int (*undo)(void *), void *object, const char *what);
/* Runs the object's undo now. */
void release(void *object);
/* Forgets the object's undo: the case has seen to it. */
void disown(void *object);
/* Zeroed memory that lasts as long as the case. */
void *scratch(size_t size);

/*
 * What should happen has WAIT_MS to do so, or PROMPT_MS if it involves no transfer. What should not
 * happen gets QUIET_MS, or RACE_MS if it takes a race.
 */
enum { WAIT_MS = 10000, PROMPT_MS = 1000, QUIET_MS = 30, RACE_MS = 200 };
int64_t now_ms(void);
void sleep_ms(int ms);

/* Repeats the statement that follows for RACE_MS. */
#define RACING for (int64_t end_ = now_ms() + RACE_MS; now_ms() < end_;)

#define EVENTUALLY(condition)                                                           \
	for (int64_t deadline_ = now_ms() + WAIT_MS; !(condition); usleep(100))         \
		if (now_ms() > deadline_)                                               \
			FAIL("never true: %s", #condition)
