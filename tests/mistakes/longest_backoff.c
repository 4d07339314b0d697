// Mistake: min_rnr_timer is left at 0, which means 655 ms, so each receive that is 20 ms late stalls the sender.
// Finds: long-rnr-timer
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	b.attr.min_rnr_timer = wrong ? 0 : 12;
	bring_up_pair();
	long began = now_ms();

	for (int i = 0; i < 3 && !verdict; i++) {
		post_send(&a, piece(a.mr, 0, 64));
		pause_ms(20);
		post_receive(&b, piece(b.mr, 0, 64));
		if (completes(&a, "the send"))
			completes(&b, "the receive");
	}
	note(NULL, "three messages took %ld ms", now_ms() - began);
	return finish();
}
