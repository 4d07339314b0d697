// Mistake: the device is opened, the program turns into a daemon, and the daemon goes on using it.
// Finds: use-after-fork
#include "common.h"

int main(int argc, char **argv)
{
	int alive[2];
	char end;

	start(argc, argv);

	// The first process only waits until the daemon has ended.
	NEED(!pipe(alive));
	if (fork_with_limit()) {
		close(alive[1]);
		NEED(!read(alive[0], &end, 1));
		wait(NULL);
		return 0;
	}

	if (wrong)
		connect_pair();
	NEED(!daemon(1, 1));
	alarm(LIMIT_S - 2);
	pause_ms(100);
	if (!wrong)
		connect_pair();
	transfer(piece(a.mr, 0, 64), piece(b.mr, 0, 64));
	return finish();
}
