// Mistake: the two ends of a connection set different path MTUs, and a message needs several packets.
// Finds: mtu-mismatch
#include "common.h"

int main(int argc, char **argv)
{
	start(argc, argv);
	open_pair();
	b.attr.path_mtu = IBV_MTU_512;
	a.attr.path_mtu = wrong ? IBV_MTU_1024 : IBV_MTU_512;
	bring_up_pair();
	write_to(card_of(&b), 8192);
	return finish();
}
