/*
 * Asks two vendors' libraries whether each device is theirs, and prints a line of their answers.
 *
 *   vendors LIBMLX5 LIBEFA
 */
#include <dlfcn.h>
#include <err.h>
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <string.h>

#define LOOK_UP(file, name) ((typeof(name) *)look_up(file, #name))

static void *look_up(const char *file, const char *name)
{
	void *library = dlopen(file, RTLD_NOW), *function = library ? dlsym(library, name) : NULL;

	if (!function)
		errx(1, "%s", dlerror());
	return function;
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: vendors LIBMLX5 LIBEFA");

	typeof(mlx5dv_is_supported) *is_mlx5 = LOOK_UP(argv[1], mlx5dv_is_supported);
	typeof(efadv_query_device) *query_efa = LOOK_UP(argv[2], efadv_query_device);
	struct ibv_device **list = ibv_get_device_list(NULL);

	if (!list)
		err(1, "ibv_get_device_list");
	for (struct ibv_device **device = list; *device; device++) {
		struct ibv_context *context = ibv_open_device(*device);
		struct efadv_device_attr attr;

		if (!context)
			err(1, "ibv_open_device");
		printf("%s mlx5: %s, efa: %s\n", (*device)->name, is_mlx5(*device) ? "yes" : "no",
		       strerror(query_efa(context, &attr, sizeof(attr))));
		ibv_close_device(context);
	}
	ibv_free_device_list(list);
	return 0;
}
