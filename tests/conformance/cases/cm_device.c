/* The library's list of open devices, and devices that change or go away. */
#include "fixture/cm.h"
#include "fixture/fakehca.h"
#include "fixture/network.h"
#include "fixture/rsocket.h"

#include <glob.h>
#include <sys/stat.h>

static int free_devices(void *list)
{
	rdma_free_devices(list);
	return 0;
}

static struct ibv_context **get_devices(void)
{
	int count = -1, listed = 0;
	struct ibv_context **list = rdma_get_devices(&count);

	CHECK(list);
	while (list[listed])
		listed++;
	CHECK_EQ(count, listed);
	defer(free_devices, list, "rdma_get_devices");
	return list;
}

static struct ibv_context *named(struct ibv_context **list, const char *name)
{
	while (*list && strcmp(ibv_get_device_name((*list)->device), name))
		list++;
	return *list;
}

CASE(ids_use_the_listed_context)
{
	struct sockaddr *address = reachable_address();
	const char *name = context()->device->name;
	struct ibv_context **list = get_devices(), *listed = named(list, name);
	struct rdma_cm_id *id = routed_id(address);

	CHECK(listed && id->verbs == listed);
	release(list);
	list = rdma_get_devices(NULL);
	CHECK(named(list, name) == listed);
	rdma_free_devices(list);
	with_qp(id);
}

/* Programs keep a context, and their objects on it, after they have freed the list. */
CASE(context_outlives_the_list)
{
	const char *name = find_device(options.device)->name;
	struct ibv_context **list = get_devices(), *listed = named(list, name);

	CHECK(listed);
	release(list);
	OWN(ibv_alloc_pd(listed));
	CHECK(named(get_devices(), name) == listed);
}

static int descriptors_for(dev_t node)
{
	struct stat status;
	glob_t found;
	int count = 0;

	OK(glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc; i++)
		count += !stat(found.gl_pathv[i], &status) && S_ISCHR(status.st_mode) &&
			 status.st_rdev == node;
	globfree(&found);
	return count;
}

static dev_t node_of(struct ibv_context *verbs)
{
	struct stat status;

	OK(fstat(verbs->cmd_fd, &status));
	return status.st_rdev;
}

static void remove_the_device(void *unused)
{
	(void)unused;
	if (variant("gid"))
		unload_fakehca();
	else
		shell("rdma link delete rxe_conf");
}

static void read_lists_until_it_is_gone(void)
{
	for (bool listed = true; listed; sleep_ms(QUIET_MS)) {
		struct ibv_context **list = get_devices();

		listed = named(list, options.device);
		release(list);
	}
}

/* The kernel takes fakehca from under its users, and waits for those of rxe to let go. */
static void prepare_for_removal(void)
{
	if (variant("gid"))
		need_removable_fakehca();
	else
		build_device();
}

CASE(context_outlives_its_device, "ipv4 gid")
{
	struct ibv_context **before, *verbs;
	struct task *removal;
	dev_t node;

	prepare_for_removal();
	verbs = named(before = get_devices(), options.device);
	CHECK(verbs);
	node = node_of(verbs);
	removal = start_task(remove_the_device, NULL);
	read_lists_until_it_is_gone();
	CHECK_STR(ibv_get_device_name(verbs->device), options.device);
	CHECK_EQ(node_of(verbs), node);
	release(before);
	CHECK_EQ(descriptors_for(node), 0);
	finish_task(removal);
}

/* The event asks for the id to be destroyed. The program then has its own objects to see to. */
CASE(removal_is_an_event, "ipv4 gid")
{
	struct rdma_cm_id *id, *unbound;
	struct ibv_async_event event;
	struct ibv_context *verbs;
	struct task *removal;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	dev_t node;

	prepare_for_removal();
	id = with_qp(bound_id(own_address()));
	if (variant("gid"))
		release(context());
	unbound = listening_id(wildcard(AF_INET));
	node = node_of(verbs = id->verbs);
	mr = new_buffer(pd = OWN(ibv_alloc_pd(verbs)), 1);
	cq = OWN(ibv_create_cq(verbs, 1, NULL, NULL, 0));
	removal = start_task(remove_the_device, NULL);
	await(id, RDMA_CM_EVENT_DEVICE_REMOVAL);
	expect_silence(unbound->channel);
	release(id);
	if (variant("gid")) {
		CHECK(readable_within(verbs->async_fd, WAIT_MS));
		OK(ibv_get_async_event(verbs, &event));
		CHECK_EQ(event.event_type, IBV_EVENT_DEVICE_FATAL);
		ibv_ack_async_event(&event);
	} else {
		CHECK(!readable_within(verbs->async_fd, QUIET_MS));
	}
	release(mr);
	release(cq);
	release(pd);
	read_lists_until_it_is_gone();
	CHECK_EQ(descriptors_for(node), 0);
	finish_task(removal);
}

/* The program has not been told, so its context must outlast the list. */
CASE(only_a_new_list_lets_a_removal_finish)
{
	struct ibv_context **list, *verbs;
	struct task *removal;
	struct ibv_pd *pd;

	build_device();
	verbs = named(list = get_devices(), options.device);
	CHECK(verbs && (pd = ibv_alloc_pd(verbs)));
	removal = start_task(remove_the_device, NULL);
	EVENTUALLY(access(verbs->device->dev_path, F_OK));
	release(list);
	OK(ibv_dealloc_pd(pd));
	read_lists_until_it_is_gone();
	finish_task(removal);
}

CASE(datagram_rsocket_lets_a_removal_finish)
{
	struct sockaddr *address;
	int fd;

	build_device();
	address = bind_rsocket(fd = new_rsocket(SOCK_DGRAM));
	CHECK_EQ(rsendto(fd, "x", 1, 0, address, size_of(address)), 1);
	expect_text(fd, "x");
	finish_task(start_task(remove_the_device, NULL));
}

/* Without an id on the device, only reading the list tells the library to let go of it. */
static int remove_and_let_go(void *unused)
{
	struct task *removal = start_task(remove_the_device, unused);

	read_lists_until_it_is_gone();
	finish_task(removal);
	return 0;
}

CASE(new_device_is_found)
{
	struct link link;

	need_lab();
	release(get_devices());
	build_device();
	defer(remove_and_let_go, NULL, "the new device");
	link = established_link();
	CHECK_STR(link.callee->verbs->device->name, options.device);
	CHECK(named(get_devices(), options.device) == link.callee->verbs);
}

CASE(failover_changes_the_address)
{
	struct rdma_cm_id *id;

	build_bond();
	defer(remove_and_let_go, NULL, "the new device");
	id = bound_id(own_address());
	fail_over();
	await(id, RDMA_CM_EVENT_ADDR_CHANGE);
}
