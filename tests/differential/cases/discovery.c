/* Which provider gets a device, what it is told, and when it must let go. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define PATTERN(text, label) { .kind = BY_MODALIAS, .pattern = text, .data = label }
#define TABLE(...) (const struct verbs_match_ent[]){ __VA_ARGS__, {} }

static struct verbs_device *alloc_device(struct verbs_sysfs_dev *sysfs)
{
	static char last_name[sizeof(sysfs->name)];

	/* OFFERED_TWICE */
	if (!strcmp(sysfs->name, last_name))
		return NULL;
	strcpy(last_name, sysfs->name);
	printf("matched by %s%s: %s at %s, %s is %#zx, index %d, driver %u, ABI %u, type %d\n",
	       sysfs->match ? (char *)sysfs->match->data : "no entry",
	       (char *)sysfs->provider_data ?: "", sysfs->name, sysfs->path, sysfs->file_name,
	       sysfs->number, sysfs->index, sysfs->driver_id, sysfs->abi, sysfs->node_type);
	printf("%u ports\n", sysfs->ports);
	return strstr(sysfs->name, "broken") ? NULL : calloc(1, sizeof(struct verbs_device));
}

static void uninit_device(struct verbs_device *device)
{
	printf("%s lets go of %s\n", device->ops->name, device->base.name);
	free(device);
}

/* It overrules its table both ways. */
static bool match_device(struct verbs_sysfs_dev *sysfs)
{
	bool wanted = sysfs->match ? sysfs->node_type != IBV_NODE_RNIC : !!strstr(sysfs->name, "odd");

	if (wanted)
		sysfs->provider_data = " and a function";
	return wanted;
}

static struct verbs_device_ops drivers[] = {
	{ .name = "first", .oldest_abi = 1, .newest_abi = 2,
	  .table = TABLE({ .kind = BY_PCI_ID, .vendor = 0xabcd, .device = 0x1e, .data = "PCI id" },
			 PATTERN("rdma_device:*Nnamed*", "name"),
			 PATTERN("acpi*:PRET[0-4]?:*", "modalias")) },
	{ .name = "second", .oldest_abi = 2, .newest_abi = 3,
	  .table = TABLE(PATTERN("pci:v0000ABCD*", "vendor"),
			 { .kind = BY_DRIVER_ID, .driver_id = 201, .data = "driver id" }) },
	{ .name = "third", .newest_abi = 3, .match_device = match_device,
	  .table = TABLE(PATTERN("acpi:*", "bus"),
			 { .kind = BY_DRIVER_ID, .driver_id = 202, .data = "driver id" }) },
	{ .name = "fourth", .oldest_abi = 4, .newest_abi = UINT32_MAX, .match_device = match_device,
	  .table = (const struct verbs_match_ent[]){ {} } },
};

static void register_drivers(void)
{
	for (struct verbs_device_ops *ops = drivers; ops < drivers + COUNT(drivers); ops++) {
		ops->alloc_context = pretend_driver.alloc_context;
		ops->alloc_device = alloc_device;
		ops->uninit_device = uninit_device;
		register_driver(ops);
	}
	unplug_device();
}

static void plug_another_device(void)
{
	static const char *const names[] = { "plain", "plain", "named", "named", "odd", "broken" };
	static const char *const modaliases[] = {
		"pci:v0000ABCDd0000001Esv00000001sd00000002bc02sc00i00\n",
		"pci:v0000ABCDd0000001Fsv00000001sd00000002bc02sc00i00\n",
		"acpi:PRET42:\n", "acpi:PRET52:\n", NULL,
	};

	snprintf(kernel_device.name, sizeof(kernel_device.name), "%s%u", names[below(COUNT(names))],
		 kernel_device.index);
	kernel_device.modalias = modaliases[below(COUNT(modaliases))];
	kernel_device.driver_id = ONE_OF(0, 201, 202, 203);
	kernel_device.abi = ONE_OF(0, 1, 2, 2, 2, 3, 4);
	kernel_device.node_type = 1 + below(7);
	kernel_device.ports = 1 + below(300);
	kernel_device.on_netlink = !one_in(3);
	plug_device();
}

static struct ibv_device **scan(void)
{
	int count;
	struct ibv_device **list = ibv_get_device_list(&count);

	REQUIRE(list);
	printf("%d listed\n", count);
	return list;
}

static void print_device(struct ibv_device *device)
{
	printf("%s drives %s (%s), at %s and %s, type %d, transport %d, index %d, GUID %#llx\n",
	       ((struct verbs_device *)device)->ops->name, ibv_get_device_name(device),
	       device->dev_name, device->ibdev_path, device->dev_path, device->node_type,
	       device->transport_type, ibv_get_device_index(device), ibv_get_device_guid(device));
}

BARE_CASE(verbs_register_driver)
{
	struct ibv_device **list, **again;

	if (!drivers->alloc_device)
		register_drivers();
	plug_another_device();
	list = scan();
	if (*list) {
		print_device(*list);
		again = scan();
		printf("the same device: %d\n", *again == *list);
		ibv_free_device_list(again);
		REQUIRE(one_in(2) || ibv_open_device(*list));
	}

	/* The list, the context and the library's own record each hold the device. */
	unplug_device();
	for (int step = 0, first = below(3); step < 3; step++) {
		printf("step %d\n", (first + step) % 3);
		switch ((first + step) % 3) {
		case 0:
			ibv_free_device_list(list);
			break;
		case 1:
			close_context();
			break;
		default:
			ibv_free_device_list(scan());
		}
	}
}
