/* The device's files, under "sys" in the current folder. */
#include <sys/stat.h>

#include "pretend/kernel.h"

#define CLASS "sys/class/infiniband_verbs"

struct kernel_device kernel_device;

static void set_file(const char *folder, const char *name, const char *text)
{
	char path[256];
	FILE *file;

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	for (char *slash = path; (slash = strchr(slash, '/')); *slash++ = '/') {
		*slash = 0;
		mkdir(path, 0700);
	}
	if (!text) {
		unlink(path);
		return;
	}
	REQUIRE((file = fopen(path, "w")) && fputs(text, file) >= 0 && !fclose(file));
}

void set_device_file(const char *name, const char *text)
{
	char folder[64];

	snprintf(folder, sizeof(folder), "sys/class/infiniband/%s", kernel_device.name);
	set_file(folder, name, text);
}

void plug_device(void)
{
	char text[64];

	rename("unplugged", CLASS "/uverbs0");
	set_file(CLASS, "abi_version", "6\n");
	set_file(CLASS, "uverbs0/dev", "1:3\n");
	set_file(CLASS, "uverbs0/ibdev", kernel_device.name);
	snprintf(text, sizeof(text), "%u\n", kernel_device.abi);
	set_file(CLASS, "uverbs0/abi_version", text);
	snprintf(text, sizeof(text), "%u: kind\n", kernel_device.node_type);
	set_device_file("node_type", text);
	set_device_file("node_guid", "0123:4567:89ab:cdef\n");
	set_device_file("device/modalias", kernel_device.modalias);
	kernel_device.index++;
	kernel_device.present = true;
}

void unplug_device(void)
{
	REQUIRE(!rename(CLASS "/uverbs0", "unplugged"));
	kernel_device.present = false;
}
