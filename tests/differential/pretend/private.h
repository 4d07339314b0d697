/* The layouts of the private ABI. rdma-core installs no header for them. */
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdbool.h>
#include <time.h>

#if RELEASE >= 65
#define PRIVATE_ABI "65"
#elif RELEASE >= 64
#define PRIVATE_ABI "64"
#elif RELEASE >= 59
#define PRIVATE_ABI "59"
#elif RELEASE >= 57
#define PRIVATE_ABI "57"
#else
#define PRIVATE_ABI "34"
#endif

/* Each of these is a public object, and then what only the library and the provider see. */
struct verbs_xrcd { struct ibv_xrcd base; uint32_t comp_mask, handle; };
struct verbs_mr { struct ibv_mr base; uint32_t type, access; };
struct verbs_dm { struct ibv_dm base; uint32_t handle; };
struct verbs_counters { struct ibv_counters base; uint32_t handle; };
struct verbs_flow_action { struct ibv_flow_action base; uint32_t handle, type; };
struct verbs_qp { struct ibv_qp_ex base; uint32_t comp_mask; void *xrcd; };
struct verbs_srq { struct ibv_srq base; uint32_t type; void *xrcd, *cq; uint32_t number; };
#if RELEASE >= 59
struct verbs_dmah { struct ibv_dmah base; uint32_t handle; };
#endif

/* Where a provider has put a CQ's ring: at an address, or at an offset in a dmabuf. */
struct verbs_create_cq_prov_attr { uint64_t length, address_or_offset; int fd; };

struct ibv_command_buffer {
	struct ibv_command_buffer *next;
	struct ib_uverbs_attr *unused, *end;
	uint8_t driver_data_index[2], headroom[2];
	uint8_t overflowed : 1, needs_extended : 1, needs_ioctl : 1;
	struct ib_uverbs_ioctl_hdr header;
};

struct verbs_match_ent {
	void *data;
	union {
		const char *pattern;
		uint64_t driver_id;
	};
	uint16_t vendor, device;
	enum __attribute__((packed)) { END_OF_TABLE, BY_PCI_ID, BY_MODALIAS, BY_DRIVER_ID } kind;
};

struct verbs_sysfs_dev {
	void *links[2], *provider_data;
	const struct verbs_match_ent *match;
	unsigned int flags;
	char file_name[IBV_SYSFS_NAME_MAX];
	dev_t number;
	char name[IBV_SYSFS_NAME_MAX], path[IBV_SYSFS_PATH_MAX], modalias[512];
	uint64_t guid;
	uint32_t driver_id;
	int node_type, index;
	uint32_t ports, abi;
	struct timespec created;
};

struct verbs_device {
	struct ibv_device base;
	const struct verbs_device_ops *ops;
	int references;
	void *links[2];
	struct verbs_sysfs_dev *sysfs;
	uint64_t core_support;
};

struct verbs_device_ops {
	const char *name;
	uint32_t oldest_abi, newest_abi;
	const struct verbs_match_ent *table;
	void *static_providers;
	bool (*match_device)(struct verbs_sysfs_dev *);
	struct verbs_context *(*alloc_context)(struct ibv_device *, int fd, void *private_data);
	struct verbs_context *(*import_context)(struct ibv_device *, int fd);
	struct verbs_device *(*alloc_device)(struct verbs_sysfs_dev *);
	void (*uninit_device)(struct verbs_device *);
};

/* These have one signature in every release. The commands are looked up by name. */
void *_verbs_init_and_alloc_context(struct ibv_device *, int fd, size_t size, size_t offset,
				    uint32_t driver_id);
void verbs_set_ops(struct verbs_context *, void *const *ops);
void verbs_uninit_context(struct verbs_context *);
struct ibv_context *verbs_open_device(struct ibv_device *, void *private_data);
int ibv_cmd_query_context(struct ibv_context *, struct ibv_command_buffer *);
extern bool verbs_allow_disassociate_destroy;
