/*
 * Every intended difference from rdma-core. Each is made up for where it arises, and only in the
 * run on rdma-core: nothing that our library does is excused, and the transcripts must be equal.
 */
#pragma once

#include <stdbool.h>

enum difference {
	/* rdma-core returns some errors without setting errno. */
	ERRNO_LEFT_UNSET,
	/* It sends what the caller's buffer or its own stack held in unused fields. We send zeros. */
	UNUSED_FIELDS_SENT,
	/* It builds the request in the core part of the provider's command. We only read the rest. */
	COMMAND_OVERWRITTEN,
	/* It tries INVOKE_WRITE with an empty request when a device is opened. */
	PROBE_AT_OPEN,
	/* conda-forge builds it without dma-buf heaps. */
	NO_HEAPS,
};

extern bool on_rdma_core;

static inline bool make_up_for(enum difference difference)
{
	(void)difference;
	return on_rdma_core;
}
