// Mistake: one buffer is in two receives at once, so the second message replaces the first.
// Finds: receives-overlap
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	size_t second = wrong ? 0 : 64;

	memset(a.buffer + 64, 'z', 64);
	post_receive(&b, piece(b.mr, 0, 64));
	post_receive(&b, piece(b.mr, second, 64));
	post_send(&a, piece(a.mr, 0, 64));
	post_send(&a, piece(a.mr, 64, 64));
	for (int i = 0; i < 2; i++)
		if (completes(&a, "a send"))
			completes(&b, "a receive");
	if (holds(b.buffer, 64, 'a'))
		holds(b.buffer + second, 64, 'z');
	return finish();
}
