/*
 * A provider for mlx5_0 with the table of verbs of release TABLE, and with ADDED more verbs in its middle,
 * as a fork might have. Any call into it shows on standard error.
 */
#include <stdio.h>
#include <stdlib.h>

#include "../../../differential/pretend/private.h"

enum {
#define OP(name, since, kinds) SLOT_##name, AFTER_##name = SLOT_##name - (since > TABLE),
#include "../../../differential/pretend/operations.h"
	SLOTS
};

static struct verbs_device *alloc_device(struct verbs_sysfs_dev *sysfs)
{
	fputs("the provider was called\n", stderr);
	return calloc(1, sizeof(struct verbs_device));
}

#define HAS(name) [SLOT_##name + (SLOT_##name > SLOT_modify_qp ? ADDED : 0)] = alloc_device

void *const forked_ops[SLOTS + ADDED] = {
	HAS(alloc_pd), HAS(create_cq), HAS(create_qp), HAS(dealloc_pd), HAS(dereg_mr),
	HAS(free_context), HAS(query_device_ex), HAS(query_port), HAS(reg_mr),
};

static const struct verbs_device_ops driver = {
	.name = "forked",
	.newest_abi = 1,
	.table = (const struct verbs_match_ent[]){
		{ .kind = BY_MODALIAS, .pattern = "rdma_device:Nmlx5*" }, {} },
	.alloc_device = alloc_device,
};

void verbs_register_driver_34(const void *);

static __attribute__((constructor)) void start(void)
{
	verbs_register_driver_34(&driver);
}
