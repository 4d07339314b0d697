/* Buffers from a dma-buf heap. No release here has them, so ours are checked and not compared. */
#include <fcntl.h>
#include <sys/mman.h>

#include "harness/intended.h"
#include "pretend/kernel.h"

#if RELEASE >= 64
void *ibv_dmabuf_heap_cc_shared_init(void);
void ibv_dmabuf_heap_destroy(void *heap);
char *ibv_dmabuf_heap_alloc(void *heap, size_t size, int *fd);
void ibv_dmabuf_heap_free(void *buffer, size_t size, int fd);

static int first_free_descriptor(void)
{
	int fd = dup(STDOUT_FILENO);

	close(fd);
	return fd;
}

BARE_CASE(dmabuf_heap)
{
	int first_free = first_free_descriptor(), fd;
	void *heap = ibv_dmabuf_heap_cc_shared_init();
	size_t size = 1 + below(1 << 20);
	char *buffer, last;

	if (make_up_for(NO_HEAPS)) {
		REQUIRE(!heap && errno == EOPNOTSUPP);
		return;
	}
	REQUIRE(heap);
	buffer = ibv_dmabuf_heap_alloc(heap, size, &fd);
	REQUIRE(kernel.failures ? !buffer && errno == kernel.error : !!buffer);
	if (buffer) {
		buffer[size - 1] = 7;
		REQUIRE(pread(fd, &last, 1, size - 1) == 1 && last == 7);
		ibv_dmabuf_heap_free(buffer, size, fd);
		REQUIRE(msync(buffer, size, MS_ASYNC) && fcntl(fd, F_GETFD) < 0);
	}
	ibv_dmabuf_heap_destroy(heap);
	REQUIRE(first_free_descriptor() == first_free);
}
#endif
