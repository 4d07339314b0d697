// Mistake: the peer never posts a receive, and with rnr_retry 7 the send is repeated for ever.
// Finds: endless-rnr
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	connect_pair();
	post_send(&a, piece(a.mr, 0, 64));
	// A receive that is only a little late is what the retries are for.
	pause_ms(20);
	if (!wrong)
		post_receive(&b, piece(b.mr, 0, 64));
	if (completes(&a, "the send") && completes(&b, "the receive"))
		holds(b.buffer, 64, 'a');
	return finish();
}
