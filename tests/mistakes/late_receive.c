// Mistake: the receive is posted after the send, and rnr_retry and min_rnr_timer allow only 2 ms for that.
// Finds: rnr-retries-exceeded
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	a.attr.rnr_retry = 3;
	bring_up_pair();
	if (!wrong)
		post_receive(&b, piece(b.mr, 0, 64));
	post_send(&a, piece(a.mr, 0, 64));
	pause_ms(300);
	if (wrong)
		post_receive(&b, piece(b.mr, 0, 64));
	if (completes(&a, "the send") && completes(&b, "the receive"))
		holds(b.buffer, 64, 'a');
	return finish();
}
