/* Finding, opening and querying a device. */
#include "fixture/network.h"
#include "fixture/newer.h"
#include "fixture/vendor.h"
#include "fixture/work.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

CASE(list, "netlink nonetlink")
{
	const char *name = find_device(options.device)->name;
	int count = -1, found = 0;
	struct ibv_device **list = ibv_get_device_list(&count);

	CHECK(list && count > 0 && !list[count]);
	for (int i = 0; i < count; i++)
		found += !strcmp(ibv_get_device_name(list[i]), name);
	CHECK_EQ(found, 1);
	ibv_free_device_list(list);
}

CASE(context_outlives_the_list)
{
	struct ibv_device **list = ibv_get_device_list(NULL), **device = list;
	struct ibv_context *opened;
	char name[IBV_SYSFS_NAME_MAX];

	CHECK(list);
	while (*device && options.device && strcmp((*device)->name, options.device))
		device++;
	CHECK(*device);
	strcpy(name, (*device)->name);
	opened = OWN(ibv_open_device(*device));
	ibv_free_device_list(list);
	CHECK_STR(ibv_get_device_name(opened->device), name);
	CHECK(OWN(ibv_alloc_pd(opened))->context == opened);
}

static uint64_t sysfs_number(const char *folder, const char *file, int base)
{
	LOOK_UP(int, ibv_read_sysfs_file, "IBVERBS_1.0", const char *, const char *, char *, size_t);
	char text[64], digits[64], *out = digits;

	CHECK(ibv_read_sysfs_file(folder, file, text, sizeof(text)) > 0);
	for (const char *in = text; *in && *in != ' '; in++)
		if (*in != ':')
			*out++ = *in;
	*out = 0;
	return strtoull(digits, NULL, base);
}

CASE(agrees_with_sysfs, "ioctl noioctl nonetlink")
{
	const struct ibv_device_attr *attr = &dut()->attr;
	const struct ibv_port_attr *port = &dut()->port;
	struct ibv_device *device = context()->device;
	char path[IBV_SYSFS_PATH_MAX + 32];

	NEED(is_kernel_device() || getenv("IBVRS_VIEW"), "not in sysfs");
	sprintf(path, "/sys/class/infiniband/%s", device->name);
	CHECK_STR(device->ibdev_path, path);
	CHECK_EQ(be64toh(ibv_get_device_guid(device)), sysfs_number(path, "node_guid", 16));
	CHECK_EQ(be64toh(attr->sys_image_guid), sysfs_number(path, "sys_image_guid", 16));
	CHECK_EQ(device->node_type, sysfs_number(path, "node_type", 10));
	CHECK_EQ(is_iwarp(), device->node_type == IBV_NODE_RNIC);
	sprintf(path, "%s/ports/%d", device->ibdev_path, options.port);
	CHECK_EQ(port->state, sysfs_number(path, "state", 10));
	CHECK_EQ(port->lid, sysfs_number(path, "lid", 16));
	CHECK_EQ(port->sm_lid, sysfs_number(path, "sm_lid", 16));
	CHECK_EQ(port->lmc, sysfs_number(path, "lid_mask_count", 10));
	sprintf(path, "/sys/class/infiniband_verbs/%s", device->dev_name);
	CHECK_STR(device->dev_path, path);
	CHECK_EQ(ibv_get_device_index(device) < 0,
		 variant("nonetlink") || is_emulated() || !is_kernel_device());
}

CASE(query, "ioctl noioctl")
{
	const struct ibv_device_attr *attr = &dut()->attr;
	struct ibv_device_attr_ex extended;

	CHECK(attr->node_guid && attr->node_guid == ibv_get_device_guid(context()->device));
	CHECK(attr->max_qp > 0 && attr->max_cq > 0 && attr->max_mr > 0 && attr->max_pd > 0);
	CHECK(attr->phys_port_cnt >= options.port && context()->num_comp_vectors > 0);
	CHECK(memchr(attr->fw_ver, 0, sizeof(attr->fw_ver)));
	memset(&extended, 0xee, sizeof(extended));
	OK(ibv_query_device_ex(context(), NULL, &extended));
	CHECK_STR(extended.orig_attr.fw_ver, attr->fw_ver);
	CHECK(!memcmp(&extended.orig_attr.node_guid, &attr->node_guid,
		      offsetof(struct ibv_device_attr, phys_port_cnt) -
			      offsetof(struct ibv_device_attr, node_guid)));
	CHECK(extended.max_dm_size != 0xeeeeeeeeeeeeeeee && extended.xrc_odp_caps != 0xeeeeeeee);
}

CASE(no_such_port, "ioctl noioctl")
{
	struct ibv_port_attr port;

	CHECK_EQ(ibv_query_port(context(), 0, &port), EINVAL);
	CHECK_EQ(ibv_query_port(context(), dut()->attr.phys_port_cnt + 1, &port), EINVAL);
}

/* A program built against older headers has smaller structs. */
CASE(queries_respect_the_callers_size)
{
	const size_t old_port = offsetof(struct ibv_port_attr, port_cap_flags2);
	const size_t old_device = offsetof(struct ibv_device_attr_ex, completion_timestamp_mask);
	struct verbs_context *ops = verbs_get_ctx(context());
	uint8_t *out = scratch(1024);

	for (int way = 0; way < 3; way++) {
		memset(out, 0xee, 1024);
		OK(way == 0 ? (ibv_query_port)(context(), options.port, (void *)out) :
		   way == 1 ? context()->ops._compat_query_port(context(), options.port, (void *)out) :
			      ops->query_port(context(), options.port, (void *)out, old_port));
		CHECK(!memcmp(out, &dut()->port, old_port));
		CHECK_EQ(out[old_port], 0xee);
	}
	OK(context()->ops._compat_query_device(context(), (void *)out));
	CHECK_EQ(out[sizeof(struct ibv_device_attr)], 0xee);
	OK(ops->query_device_ex(context(), NULL, (void *)out, old_device));
	CHECK_EQ(((struct ibv_device_attr *)out)->max_qp, dut()->attr.max_qp);
	for (size_t i = old_device; i < 1024; i++)
		CHECK_EQ(out[i], 0xee);
}

static int count_descriptors(bool inherited_only)
{
	DIR *folder = opendir("/proc/self/fd");
	int count = 0;

	CHECK(folder);
	for (struct dirent *entry; (entry = readdir(folder));)
		count += entry->d_name[0] != '.' &&
			 !(inherited_only && fcntl(atoi(entry->d_name), F_GETFD) & FD_CLOEXEC);
	closedir(folder);
	return count;
}

CASE(descriptors_close_on_exec)
{
	int before = count_descriptors(true);

	new_end((struct shape){ .channel = true });
	CHECK_EQ(count_descriptors(true), before);
}

/* Shared mappings only: the allocator's private ones come and go. */
static int count_shared_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char rights[8];
	int count = 0;

	CHECK(maps);
	while (fscanf(maps, "%*s %7s%*[^\n]", rights) == 1)
		count += rights[3] == 's';
	fclose(maps);
	return count;
}

CASE(closing_gives_everything_back)
{
	struct ibv_device *device = find_device(options.device);
	int descriptors = 0, mappings = 0;

	for (int round = 0; round < 8; round++) {
		struct ibv_context *opened = OWN(ibv_open_device(device));
		struct ibv_comp_channel *channel = OWN(ibv_create_comp_channel(opened));
		struct ibv_cq *cq = OWN(ibv_create_cq(opened, 100, NULL, channel, 0));
		struct ibv_qp_init_attr init = small_qp(is_efa() ? IBV_QPT_UD : IBV_QPT_RC, cq);
		struct ibv_pd *pd = OWN(ibv_alloc_pd(opened));

		release(OWN(ibv_create_qp(pd, &init)));
		release(pd);
		release(cq);
		release(channel);
		release(opened);
		if (!round) {
			descriptors = count_descriptors(false);
			mappings = count_shared_mappings();
		}
	}
	CHECK_EQ(count_descriptors(false), descriptors);
	CHECK_EQ(count_shared_mappings(), mappings);
}

/* The device node of the device under test, found without the library. */
static void find_node(char node[static 64])
{
	glob_t found;

	NEED(!glob("/sys/class/infiniband_verbs/uverbs*/ibdev", 0, NULL, &found) && found.gl_pathc > 1,
	     "needs two kernel devices");
	for (char **path = found.gl_pathv; *path; path++) {
		FILE *file = fopen(*path, "re");
		char name[IBV_SYSFS_NAME_MAX];

		CHECK(file && fscanf(file, "%63s", name) == 1);
		fclose(file);
		if (!strcmp(name, options.device))
			snprintf(node, 64, "/dev/infiniband/%s", basename(dirname(*path)));
	}
	globfree(&found);
}

/* As in a container that is given one of the machine's devices. */
CASE(only_one_has_a_node, "netlink nonetlink")
{
	struct ibv_device **list;
	struct stat status;
	char node[64] = "";
	int count;

	need_lab();
	NEED(options.device, "needs --device");
	find_node(node);
	OK(stat(node, &status));
	OK(unshare(CLONE_NEWNS));
	OK(mount("none", "/dev", "none", MS_REC | MS_PRIVATE, NULL));
	OK(mount("none", "/dev/infiniband", "tmpfs", 0, NULL));
	OK(mknod(node, status.st_mode, status.st_rdev));
	new_pd();
	CHECK((list = ibv_get_device_list(&count)));
	CHECK_EQ(count, 1);
	ibv_free_device_list(list);
}
