#include "harness/subject.h"

#include "harness/case.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <sys/wait.h>

static const char *file_of(const void *code)
{
	static char path[PATH_MAX];
	Dl_info found;

	return dladdr(code, &found) && realpath(found.dli_fname, path) ? path : "unknown";
}

const char *library_path(void)
{
	return file_of(dlvsym(RTLD_DEFAULT, "ibv_open_device", "IBVERBS_1.1"));
}

/* The provider is the file whose code a post calls. */
static void print_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL), **device = list;
	struct ibv_context *context = NULL;

	while (list && *device && options.device && strcmp((*device)->name, options.device))
		device++;
	if (list && *device)
		context = ibv_open_device(*device);
	printf("device: %s, port %d\n", context ? (*device)->name : "none", options.port);
	if (context) {
		printf("provider: %s\n", file_of(context->ops.post_send));
		ibv_close_device(context);
	}
	if (list)
		ibv_free_device_list(list);
}

void print_subject(void)
{
	pid_t child;

	printf("library: %s\n", library_path());
	fflush(stdout);
	child = fork();
	if (!child) {
		print_device();
		exit(EXIT_SUCCESS);
	}
	if (child > 0)
		waitpid(child, NULL, 0);
}
