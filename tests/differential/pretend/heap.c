/* A dma-buf heap, whose buffers are ordinary shared memory. */
#include <fcntl.h>
#include <sys/mman.h>

#include "pretend/kernel.h"

long answer_heap(struct dma_heap_allocation_data *request)
{
	if (kernel.failures)
		return -kernel.error;
	REQUIRE(!request->fd && !request->heap_flags && request->fd_flags == (O_RDWR | O_CLOEXEC));
	request->fd = memfd_create("dmabuf", MFD_CLOEXEC);
	return ftruncate(request->fd, request->len) ? -errno : 0;
}
