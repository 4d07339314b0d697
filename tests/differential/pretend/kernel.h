/* A kernel with one RDMA device, inside this process. It prints what it is asked. */
#pragma once

#include <linux/dma-heap.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "harness/case.h"

/* Numbers that are newer than the oldest headers this is built with. */
enum { OBJECT_DMAH = 17, OBJECT_DMABUF, OBJECT_COMP_CNTR };

/* A driver's attribute says what it is by the remainder of its id. */
enum attribute_kind { INPUT, OUTPUT, HANDLE, NEW_HANDLE, KINDS, NEW_DESCRIPTOR };
#define FIRST_DRIVER_ATTRIBUTE 0x1004

extern struct kernel {
	enum age { EVERYTHING, NO_METHODS, NO_INVOKE_WRITE, NO_IOCTL } age;
	/* It refuses a method that has a mandatory attribute of the driver's. */
	bool old_driver;
	/* This many of the observed requests fail, with this errno. */
	int failures, error;
	bool replies_on_failure;
	/* How many bytes at the end of the driver's reply are not written. */
	size_t unwritten;
	/* Makes sense of the core's reply, which is otherwise random. */
	void (*shape_reply)(void *reply, size_t size);
	/* Requests are printed, and can fail, only while this is set. */
	bool observed;
	/* How often it was asked for something that it lacks. */
	int refusals;
} kernel;

extern struct kernel_device {
	char name[32];
	const char *modalias;
	unsigned int index, driver_id, abi, node_type, ports;
	bool present, on_netlink;
} kernel_device;

/* trap.c: from here on, the system calls that concern RDMA come to the functions below. */
void start_kernel(void);
/* The descriptor that the device was last opened as. */
extern int command_fd;

/* uverbs.c. Like the rest, these return what the system call does: a negative errno on failure. */
void choose_kernel(void);
long answer_write(const void *message, size_t size);
long answer_ioctl(struct ib_uverbs_ioctl_hdr *header);

/* heap.c */
long answer_heap(struct dma_heap_allocation_data *request);

/* netlink.c */
long answer_netlink(int socket, const void *question);

/* sysfs.c: shows `kernel_device`, or takes it away. */
void plug_device(void);
void unplug_device(void);
/* Writes a file in the device's folder. */
void set_device_file(const char *name, const char *text);
