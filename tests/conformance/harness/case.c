/* The inside of a case's process. */
#include "harness/sandbox.h"
#include "harness/verdict.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <time.h>

static struct verdict *verdict;
static const char *running_variant;
static char activity[sizeof(verdict->doing)];

static struct undo {
	int (*run)(void *);
	void *object;
	const char *what;
} undos[1024];
static size_t undo_count;

#define FORMAT_INTO(buffer, format)                                     \
	do {                                                            \
		va_list arguments;                                      \
		va_start(arguments, format);                            \
		vsnprintf(buffer, sizeof(buffer), format, arguments);   \
		va_end(arguments);                                      \
	} while (0)

bool variant(const char *word)
{
	size_t length = strlen(word);

	for (const char *at = running_variant; *at; at += *at == '-') {
		if (strcspn(at, "-") == length && !memcmp(at, word, length))
			return true;
		at += strcspn(at, "-");
	}
	return false;
}

void doing(const char *format, ...)
{
	FORMAT_INTO(activity, format);
	strcpy(verdict->doing, activity);	/* in case of a crash or a hang */
}

void fail_at(const char *file, int line, const char *format, ...)
{
	char text[320];

	FORMAT_INTO(text, format);
	if (!atomic_exchange(&verdict->failed, true))
		snprintf(verdict->failure, sizeof(verdict->failure), "%s%s%s (%s:%d)", activity,
			 *activity ? ": " : "", text, file, line);
	_exit(EXIT_FAILURE);
}

void deviates(const char *format, ...)
{
	if (!atomic_exchange(&verdict->deviated, true))
		FORMAT_INTO(verdict->deviation, format);
}

static void undo(struct undo entry)
{
	int result = entry.run ? entry.run(entry.object) : 0;

	if (result)
		FAIL("undoing %s returned %d (errno: %m)", entry.what, result);
}

void finish_case(void)
{
	doing("cleaning up");
	while (undo_count)
		undo(undos[--undo_count]);
	exit(EXIT_SUCCESS);
}

void remark(const char *format, ...)
{
	FORMAT_INTO(verdict->skip_reason, format);
}

void skip(const char *format, ...)
{
	if (!atomic_exchange(&verdict->skipped, true))
		FORMAT_INTO(verdict->skip_reason, format);
	finish_case();
}

void run_case(const struct test_case *test, const char *variant_name, struct verdict *shared)
{
	verdict = shared;
	running_variant = variant_name;
	if (variant("noioctl"))
		refuse_rdma_ioctls(ENOTTY);
	if (variant("nonetlink"))
		refuse_rdma_netlink();
	if (variant("novm"))
		refuse_process_vm();
	if (variant("nouffd"))
		refuse_userfaultfd();
	if (variant("noroot"))
		give_up_root();
	if (variant("nodump"))
		forbid_tracing();
	test->body();
	finish_case();
}

void defer(int (*run)(void *), void *object, const char *what)
{
	CHECK(undo_count < COUNT(undos));
	undos[undo_count++] = (struct undo){ run, object, what };
}

static struct undo take_undo(void *object)
{
	for (size_t i = undo_count; i--;) {
		struct undo entry = undos[i];

		if (entry.object == object) {
			memmove(&undos[i], &undos[i + 1], (--undo_count - i) * sizeof(entry));
			return entry;
		}
	}
	FAIL("the case does not own %p", object);
}

void release(void *object)
{
	undo(take_undo(object));
}

void disown(void *object)
{
	take_undo(object);
}

void *scratch(size_t size)
{
	static max_align_t arena[(4 << 20) / sizeof(max_align_t)];
	static _Atomic size_t used;
	size_t units = size / sizeof(arena[0]) + 1, first = atomic_fetch_add(&used, units);

	CHECK(first + units <= COUNT(arena));
	return &arena[first];
}

int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void sleep_ms(int ms)
{
	usleep(ms * 1000);
}
