// Mistake: memory is unmapped between the post of a receive and its message.
// Finds: region-unmapped
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	post_receive(&b, piece(b.mr, 0, 64));
	NEED(!munmap(b.buffer + (wrong ? 0 : BUFFER / 2), BUFFER / 2));
	map(b.buffer + (wrong ? 0 : BUFFER / 2), BUFFER / 2);
	if (post_send(&a, piece(a.mr, 0, 64)) && completes(&a, "the send"))
		completes(&b, "the receive");
	return finish();
}
