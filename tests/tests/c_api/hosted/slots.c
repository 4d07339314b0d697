/*
 * Prints a line for each device: its name, and the file that each data-path slot points into.
 *
 *   slots [LIBRARY]    LIBRARY is opened and closed again before the devices are listed
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>

static void describe(struct ibv_device *device)
{
	struct ibv_context *context = ibv_open_device(device);

	if (!context)
		err(1, "ibv_open_device");

	/* Not req_notify_cq, which rxe's provider fills with a function of libibverbs. */
	const struct ibv_context_ops *ops = &context->ops;
	void *slots[] = { ops->post_send, ops->post_recv, ops->poll_cq, ops->post_srq_recv, ops->bind_mw };

	printf("%s", device->name);
	for (size_t i = 0; i < sizeof(slots) / sizeof(*slots); i++) {
		Dl_info found;

		printf(" %s", dladdr(slots[i], &found) ? found.dli_fname : "nowhere");
	}
	putchar('\n');
	if (ibv_close_device(context))
		err(1, "ibv_close_device");
}

int main(int argc, char **argv)
{
	struct ibv_device **list;

	if (argc > 1) {
		void *library = dlopen(argv[1], RTLD_NOW);

		if (!library || dlclose(library))
			errx(1, "%s", dlerror());
	}
	list = ibv_get_device_list(NULL);
	if (!list)
		err(1, "ibv_get_device_list");
	for (struct ibv_device **device = list; *device; device++)
		describe(*device);
	ibv_free_device_list(list);
	return 0;
}
