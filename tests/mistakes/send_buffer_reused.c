// Mistake: the next message is written into a send buffer before the last send has completed.
// Finds: send-buffer-changed
#include "common.h"

enum { COUNT = 8, SIZE = 4096 };

int main(int argc, char **argv)
{
	int damaged = 0;

	start(argc, argv);
	connect_pair();

	// The buffer of an inline send is free at once.
	post_receive(&b, piece(b.mr, 0, 16));
	post(&a, piece(a.mr, 0, 16),
	     (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE });
	memset(a.buffer, 0, 16);
	NEED(completes(&a, "the inline send") && completes(&b, "its receive") && holds(b.buffer, 16, 'a'));

	for (int i = 0; i < COUNT; i++)
		post_receive(&b, piece(b.mr, i * SIZE, SIZE));
	for (int i = 0; i < COUNT; i++) {
		size_t offset = wrong ? 0 : i * SIZE;

		memset(a.buffer + offset, i, SIZE);
		post_send(&a, piece(a.mr, offset, SIZE));
	}
	for (int i = 0; i < COUNT && completes(&a, "a send") && completes(&b, "a receive"); i++)
		damaged += b.buffer[i * SIZE] != i || b.buffer[(i + 1) * SIZE - 1] != i;
	if (damaged)
		note("failed", "%d of %d messages carried a later one's bytes", damaged, COUNT);
	return finish();
}
