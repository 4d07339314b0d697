/* A context: how it is made, what its slots hold, and what goes with it. */
#include <fcntl.h>

#include "pretend/kernel.h"
#include "pretend/provider.h"

static bool is_open(int fd)
{
	return fcntl(fd, F_GETFD) >= 0;
}

static void print_context(void)
{
	printf("%s descriptor, events on %d, %d vectors, core support %#zx, device %s\n",
	       context->cmd_fd == command_fd ? "the device's" : "another", context->async_fd,
	       context->num_comp_vectors, ((struct verbs_device *)context->device)->core_support,
	       context->device->name);
}

/* The inline functions of verbs.h read these words. */
static void print_slots(struct verbs_context *extended)
{
	void **words = (void **)extended;

	printf("size %zu, compatibility %p\n", extended->sz, extended->context.abi_compat);
	for (void **slot = words; slot < (void **)&extended->context.cmd_fd; slot++) {
		if (slot == (void **)&extended->sz)
			continue;
		printf("slot %td: %s\n", slot - words,
		       operation_at(*slot) ?: *slot ? "the library's" : "empty");
	}
}

#if RELEASE >= 57
static struct ibv_fd_arr *some_descriptors(void)
{
	struct ibv_fd_arr *list = NEW(ibv_fd_arr);

	list->count = 1 + below(4);
	list->arr = allocate("descriptors", list->count * sizeof(int));
	return MAYBE(list);
}
#define GET_CONTEXT_COMMAND OR_NONE(CMD(get_context)), some_descriptors()
#else
#define GET_CONTEXT_COMMAND OR_NONE(CMD(get_context))
#endif

static int get_context(struct verbs_context *extended)
{
	int error = CALL(extended, GET_CONTEXT_COMMAND, METHOD_RESP(get_context_resp));

	print_context();
	return error;
}

BARE_CASE(ibv_cmd_get_context)
{
	if (verbs_open_device(pretend_device(), get_context))
		print_context();
}

CASE(ibv_cmd_query_context)
{
	CALL(context, CHAIN(DEVICE, QUERY_CONTEXT));
	print_context();
}

/* A failure is the provider's or, if that has succeeded, the kernel's to make an event file. */
BARE_CASE(verbs_open_device)
{
	if (CALL_FOR(A_POINTER, pretend_device(), NULL))
		print_context();
	printf("the device is %s\n", is_open(command_fd) ? "open" : "closed");
}

static int set_twice(struct verbs_context *extended)
{
	set_operations(extended, 2);
	set_operations(extended, 2);
	return 0;
}

BARE_CASE(verbs_set_ops)
{
	kernel.age = EVERYTHING;
	REQUIRE(verbs_open_device(pretend_device(), set_twice));
	print_slots(verbs_get_ctx(context));
}

/* A provider can make a device that the kernel does not list, as mlx5 does for VFIO. */
BARE_CASE(_verbs_init_and_alloc_context)
{
	struct verbs_device device = { .base.name = "own", .ops = &pretend_driver, .references = 1 };

	REQUIRE(pretend_device() && verbs_open_device(&device.base, set_twice));
	printf("descriptors %d and %d, index %d, %d references\n", context->cmd_fd, context->async_fd,
	       ibv_get_device_index(&device.base), device.references);
	print_slots(verbs_get_ctx(context));
	close_context();
	printf("%d references\n", device.references);
}

CASE(verbs_uninit_context)
{
	int commands = context->cmd_fd, events = context->async_fd;

	printf("open before: %d %d\n", is_open(commands), is_open(events));
	close_context();
	printf("open after: %d %d\n", is_open(commands), is_open(events));
}
