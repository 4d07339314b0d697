/*
 * What a program meets on a real host, and not in the lab as it boots: hosts CASE ADDRESS.
 * It runs as root in a guest whose one device is rxe0 at ADDRESS, and exits with 0 if all is right.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_cma_abi.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition), exit(1)))

static struct sockaddr_in address = { .sin_family = AF_INET };
static enum { NOTHING, INTERNAL_ERRNO, TWO_PATHS } pretence;

/* A driver that lets the kernel's internal ENOTSUPP out. */
int ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	void *argument;

	va_start(rest, request);
	argument = va_arg(rest, void *);
	va_end(rest);
	if (request == RDMA_VERBS_IOCTL && pretence == INTERNAL_ERRNO)
		return errno = 524, -1;
	return syscall(SYS_ioctl, fd, request, argument);
}

/* A route with two paths, on a kernel that copies a record only if a byte is left after it. */
ssize_t write(int fd, const void *bytes, size_t size)
{
	const struct ucma_abi_query *command = bytes;
	ssize_t written = syscall(SYS_write, fd, bytes, size);
	struct ucma_abi_query_path_resp *answer;

	if (written != sizeof(*command) || pretence != TWO_PATHS ||
	    command->cmd != UCMA_CMD_QUERY || command->option != UCMA_QUERY_PATH)
		return written;
	answer = (void *)command->response;
	answer->num_paths = 2;
	if (command->out > sizeof(*answer) + 2 * sizeof(answer->path_data[0]))
		answer->path_data[1] = answer->path_data[0];
	return written;
}

static struct rdma_cm_id *routed_id(void)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, NULL, (void *)&address, 5000) && !rdma_resolve_route(id, 5000));
	return id;
}

static struct ibv_qp_init_attr small_qp(struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1 }, .qp_type = IBV_QPT_RC
	};
}

static void module_is_loaded_on_demand(void)
{
	CHECK(!system("until rmmod rdma_ucm 2>/dev/null; do sleep 0.1; done"));
	CHECK(rdma_create_event_channel());
}

static dev_t number_of(const char *path)
{
	struct stat status;

	CHECK(!stat(path, &status));
	return status.st_rdev;
}

static void make_udev_link(dev_t number)
{
	char path[32];

	snprintf(path, sizeof(path), "/dev/char/%u:%u", major(number), minor(number));
	CHECK(!mknod(path, S_IFCHR | 0600, number));
}

static dev_t verbs_number, cm_number;

/* For this process alone, both files become /dev/null, and udev has made no link yet. */
static void outdate_the_nodes(void)
{
	verbs_number = number_of("/dev/infiniband/uverbs0");
	cm_number = number_of("/dev/infiniband/rdma_cm");
	CHECK(!unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	CHECK(!mount("none", "/dev", "tmpfs", 0, NULL));
	CHECK(!mkdir("/dev/infiniband", 0755) && !mkdir("/dev/char", 0755));
	CHECK(!mknod("/dev/infiniband/uverbs0", S_IFCHR | 0600, makedev(1, 3)));
	CHECK(!mknod("/dev/infiniband/rdma_cm", S_IFCHR | 0600, makedev(1, 3)));
}

static void stale_nodes_are_passed_over(void)
{
	outdate_the_nodes();
	make_udev_link(verbs_number);
	make_udev_link(cm_number);
	routed_id();
}

static void udev_is_waited_for(void)
{
	outdate_the_nodes();
	if (!fork()) {
		usleep(400000);
		make_udev_link(cm_number);
		usleep(400000);
		make_udev_link(verbs_number);
		_exit(0);
	}
	routed_id();
}

static int count_pds(void)
{
	FILE *listing = popen("rdma resource show pd", "r");
	char line[256], own[32];
	int count = 0;

	snprintf(own, sizeof(own), " pid %d ", getpid());
	while (fgets(line, sizeof(line), listing))
		count += !!strstr(line, own);
	CHECK(!pclose(listing));
	return count;
}

static void only_ids_hold_a_pd(void)
{
	struct ibv_context **list = rdma_get_devices(NULL);
	struct rdma_cm_id *id, *other;
	struct ibv_pd *pd;

	CHECK(list && count_pds() == 0);
	pd = (id = routed_id())->pd;
	CHECK(!rdma_destroy_id(id) && count_pds() == 1);
	CHECK((id = routed_id())->pd == pd && (other = routed_id())->pd == pd);
	rdma_free_devices(list);
	CHECK(!rdma_destroy_id(other));
	/* A child's copy of the last id takes nothing from its parent. */
	if (!fork()) {
		rdma_destroy_id(id);
		_exit(0);
	}
	CHECK(wait(NULL) > 0 && count_pds() == 1);
	CHECK(!rdma_destroy_id(id) && count_pds() == 0);
}

static __attribute__((noinline)) void paint_the_stack(void)
{
	char below[32768];

	memset(below, 0xa5, sizeof(below));
	__asm__ volatile("" : : "r"(below) : "memory");
}

#define CHECK_PADDING(value)                                                    \
	do {                                                                    \
		typeof(value) fields;                                           \
		memset(&fields, 0xff, sizeof(fields));                          \
		__builtin_clear_padding(&fields);                               \
		for (size_t i = 0; i < sizeof(fields); i++)                     \
			CHECK(((char *)&fields)[i] || !((char *)&(value))[i]);  \
	} while (0)

#define FILL(value, call)                               \
	do {                                            \
		memset(&value, 0, sizeof(value));       \
		paint_the_stack();                      \
		CHECK(!(call));                         \
		CHECK_PADDING(value);                   \
	} while (0)

static void padding_stays_zero(void)
{
	struct rdma_cm_id *id = routed_id();
	struct ibv_context *context = id->verbs;
	struct ibv_qp_init_attr init = small_qp(NULL);
	struct ibv_wc received = { .slid = 1 };
	struct ibv_grh grh = { 0 };
	struct ibv_device_attr_ex device_ex;
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	struct ibv_qp_attr attr;
	struct ibv_ah_attr ah;
	int mask;

	CHECK(!rdma_create_qp(id, NULL, &init));
	FILL(device, ibv_query_device(context, &device));
	FILL(device_ex, ibv_query_device_ex(context, NULL, &device_ex));
	FILL(port, ibv_query_port(context, 1, &port));
	FILL(attr, ibv_query_qp(id->qp, &attr, IBV_QP_AV, &init));
	FILL(init, ibv_query_qp(id->qp, &attr, IBV_QP_CAP, &init));
	FILL(ah, ibv_init_ah_from_wc(context, 1, &received, &grh, &ah));
	FILL(attr, (attr.qp_state = IBV_QPS_INIT, rdma_init_qp_attr(id, &attr, &mask)));
	CHECK_PADDING(id->route);
	CHECK_PADDING(id->route.path_rec[0]);
}

static void alternate_path_arrives(void)
{
	struct rdma_route *route;

	pretence = TWO_PATHS;
	route = &routed_id()->route;
	CHECK(route->num_paths == 2 && !memcmp(&route->path_rec[0].dgid, &route->path_rec[1].dgid, 16));
}

static void internal_errno_is_an_errno(void)
{
	struct rdma_cm_id *id = routed_id();
	struct ibv_qp_init_attr init = small_qp(ibv_create_cq(id->verbs, 8, NULL, NULL, 0));

	pretence = INTERNAL_ERRNO;
	CHECK(rdma_create_qp(id, NULL, &init) == -1 && (errno == 524 || errno == EOPNOTSUPP));
}

int main(int count, char **arguments)
{
	CHECK(count == 3 && inet_pton(AF_INET, arguments[2], &address.sin_addr));
#define CASE(name) if (!strcmp(arguments[1], #name)) return name(), 0
	CASE(module_is_loaded_on_demand);
	CASE(stale_nodes_are_passed_over);
	CASE(udev_is_waited_for);
	CASE(only_ids_hold_a_pd);
	CASE(padding_stays_zero);
	CASE(alternate_path_arrives);
	CASE(internal_errno_is_an_errno);
	CHECK(!"no such case");
}
