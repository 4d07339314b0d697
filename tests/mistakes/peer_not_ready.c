// Mistake: the peer's QP stays in INIT, and a timeout of 0 waits for ever.
// Finds: request-stalled
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	a.attr.timeout = 0;
	bring_up(&a, IBV_QPS_RTS);
	bring_up(&b, wrong ? IBV_QPS_INIT : IBV_QPS_RTR);
	write_to(card_of(&b), 64);
	return finish();
}
