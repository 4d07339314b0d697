/*
 * Every intended difference from rdma-core. Each is made up for where it arises, and only in the
 * run on rdma-core, or else kept out of both runs by a line that names it. Nothing that our library
 * does is excused, and the transcripts must be equal.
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
	/* It leaves the kernel's reply in the core part of the provider's, after a failure or in place
	 * of a method, and gathers the chain in a method's first block. No provider reads either. */
	BUFFERS_USED_AS_SCRATCH,
	/* It sends the driver's part of a query's command, which the kernel never reads. */
	QUERY_DATA_SENT,
	/* It leaves some results as they were: fields that a reply lacks, the text of an empty file,
	 * the type of a basic SRQ that no method made, and in older releases an SRQ's PD and a region's
	 * access. We set them. */
	RESULTS_LEFT_UNSET,
	/* It leaves part of a text that does not fit, and sets no errno. We say EOVERFLOW. */
	OVERFLOW_UNREPORTED,
	/* It asks the kernel for no completions. */
	EMPTY_POLL,
	/* It offers a device again to a provider that failed to allocate it. */
	OFFERED_TWICE,
	/* It reads past the QP of a provider that makes no extended ones. */
	QP_OVERREAD,
	/* Before 64, ibv_reg_mr_ex falls back neither to older operations nor to older commands. */
	OLDER_REGISTRATION,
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
