#include <fcntl.h>

#include "pretend/kernel.h"
#include "pretend/provider.h"

#define DRIVER_ID 200

/* As in some real providers, the library's part is not at the start. */
struct own_context {
	uint64_t before[3];
	struct verbs_context extended;
	uint64_t after[5];
};

struct ibv_context *context;

struct verbs_context *new_context(struct ibv_device *device, int fd)
{
	struct own_context *own = _verbs_init_and_alloc_context(
		device, fd, sizeof(*own), offsetof(struct own_context, extended), DRIVER_ID);

	REQUIRE(own);
	context = &own->extended.context;
	set_operations(&own->extended, 1);
	return &own->extended;
}

void free_context(struct ibv_context *old)
{
	static const struct own_context zeros;
	struct own_context *own = (void *)((char *)old - offsetof(typeof(*own), extended.context));

	verbs_uninit_context(&own->extended);
	REQUIRE(!memcmp(own->before, zeros.before, sizeof(zeros.before)));
	REQUIRE(!memcmp(own->after, zeros.after, sizeof(zeros.after)));
	free(own);
	context = NULL;
}

/* The private data, if there is any, is a function that does a case's work on the new context. */
static struct verbs_context *alloc_context(struct ibv_device *device, int fd, void *private_data)
{
	struct verbs_context *extended = new_context(device, fd);
	int (*get_context)(void *, void *, size_t, void *, void *, size_t) =
		private_symbol("ibv_cmd_get_context");
	int (*introduce)(struct verbs_context *) = private_data;

	/* NULL is right for every argument that follows, however many this release has. */
	errno = introduce ? introduce(extended) : get_context(extended, NULL, 0, NULL, NULL, 0);
	if (!errno)
		return extended;
	free_context(context);
	return NULL;
}

static struct verbs_context *import_context(struct ibv_device *device, int fd)
{
	struct verbs_context *extended = new_context(device, fd);

	REQUIRE(!ibv_cmd_query_context(context, NULL));
	return extended;
}

static struct verbs_device *alloc_device(struct verbs_sysfs_dev *sysfs)
{
	(void)sysfs;
	return calloc(1, sizeof(struct verbs_device));
}

const struct verbs_device_ops pretend_driver = {
	.name = "pretend",
	.newest_abi = 1,
	.table = (const struct verbs_match_ent[]){ { .kind = BY_DRIVER_ID, .driver_id = DRIVER_ID }, {} },
	.alloc_context = alloc_context,
	.import_context = import_context,
	.alloc_device = alloc_device,
};

void register_driver(const struct verbs_device_ops *ops)
{
	void (*function)(const void *) = private_symbol("verbs_register_driver_" PRIVATE_ABI);

	function(ops);
}

void start_provider(void)
{
	REQUIRE(!setenv("VERBS_LOG_LEVEL", "2", 1) && !setenv("VERBS_LOG_FILE", "log", 1));
	register_driver(&pretend_driver);
}

struct ibv_device *pretend_device(void)
{
	static struct ibv_device **list;

	if (!list)
		list = ibv_get_device_list(NULL);
	REQUIRE(list && list[0]);
	return list[0];
}

void open_context(void)
{
	struct ibv_device *device = pretend_device();
	enum age age = kernel.age;
	bool imported = age <= NO_METHODS && one_in(5);

	printf("a kernel of age %d, and an %s context\n", age, imported ? "imported" : "opened");
	if (imported) {
		/* It takes some methods to import a context, even where the case's own is lacking. */
		kernel.age = EVERYTHING;
		REQUIRE(ibv_import_device(open("/dev/infiniband/uverbs0", O_RDWR)));
		kernel.age = age;
	} else {
		REQUIRE(ibv_open_device(device));
	}
	verbs_allow_disassociate_destroy = one_in(2);
}

void close_context(void)
{
	if (context)
		REQUIRE(!ibv_close_device(context) && !context);
}
