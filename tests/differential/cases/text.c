/* The helpers that read and write text. */
#include <fcntl.h>

#include "pretend/kernel.h"
#include "pretend/provider.h"

BARE_CASE(ibv_read_ibdev_sysfs_file)
{
	static const char *const texts[] = { "", "\n", "1234567", "1234567\n", "12345678", "a\nb\n", NULL };
	struct verbs_sysfs_dev *sysfs = ((struct verbs_device *)pretend_device())->sysfs;
	const char *text = texts[below(COUNT(texts))];
	size_t size = ONE_OF(4, 8, 8, 9, 64);
	void *device = one_in(12) ? NULL : sysfs;
	char *buffer = allocate("text", size);

	set_device_file("ports/1/2/3/4/file", text);
	if (text && !*text)
		*buffer = 0; /* RESULTS_LEFT_UNSET */
	if (text && device && strcspn(text, "\n") >= size && make_up_for(OVERFLOW_UNREPORTED)) {
		printf("fails with -1, errno %d\n", EOVERFLOW);
		return;
	}
	/* The last of these arguments are passed on the stack. */
	CALL_FOR(A_COUNT, buffer, size, device,
		 "%s/%d/%u/%ld/%x/%s", "ports", 1, 2, 3, 4, "file");
}

/* VERBS_LOG_LEVEL is 2. */
CASE(__verbs_log)
{
	void (*log)(struct verbs_context *, uint32_t, const char *, ...) =
		private_symbol(current_case->name);
	static off_t seen;
	char text[4096];
	ssize_t size;
	int file;

	errno = EDOM;
	log(verbs_get_ctx(context), 1 + below(4), "%s: %d %#zx %.3f %c %u %*s|%m\n", "words", any32(),
	    any64(), any32() / 7.0, 'a' + below(26), any32(), (int)ONE_OF(1, 20, 3000), "end");
	printf("errno %d\n", errno);

	fflush(NULL);
	file = open("log", O_RDONLY | O_CREAT, 0600);
	REQUIRE((size = pread(file, text, sizeof(text), seen)) >= 0 && !close(file));
	printf("logged: %.*s\n", (int)size, text);
	seen += size;
}
