/* A crowd on shm0 whose members are killed and stopped at random moments. */
#include "fixture/crowd.h"
#include "fixture/network.h"
#include "fixture/process.h"
#include "fixture/random.h"
#include "fixture/shm.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { NOBODY = -1 };

static struct board *board;
static pid_t members[CROWD];
static const char *fabric;
/* This process's PID namespace, if each member is to have one of its own. */
static int home = -1;

static void spawn(int place)
{
	pid_t child;

	if (home >= 0)
		OK(unshare(CLONE_NEWPID));
	CHECK((child = fork()) >= 0);
	if (!child) {
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		live_in_crowd(board, place);
		finish_case();
	}
	if (home >= 0)
		OK(setns(home, CLONE_NEWPID));
	members[place] = child;
}

static void signal_member(int place, int signal)
{
	int status;

	if (signal == SIGKILL)
		board->of[place].life++;
	OK(kill(members[place], signal));
	if (signal == SIGCONT)
		return;
	CHECK_EQ(waitpid(members[place], &status, signal == SIGSTOP ? WUNTRACED : 0), members[place]);
	CHECK_EQ(status, signal == SIGSTOP ? W_STOPCODE(SIGSTOP) : SIGKILL);
}

/* Each member but the `absent` one receives this many more messages from each. */
static void expect_traffic(int absent, uint64_t messages)
{
	uint64_t before[CROWD][CROWD];

	for (int to = 0; to < CROWD; to++)
		for (int from = 0; from < CROWD; from++)
			before[to][from] = board->of[to].received[from];
	for (int to = 0; to < CROWD; to++)
		for (int from = 0; from < CROWD; from++)
			if (to != absent && from != absent)
				EVENTUALLY(board->of[to].received[from] >= before[to][from] + messages);
}

static void gather_crowd(void)
{
	fabric = use_private_fabric();
	if (variant("direct"))
		OK(setenv("IBVRS_SHM_DIRECT", "1", 1));
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(board != MAP_FAILED);
	for (int place = 0; place < CROWD; place++)
		board->of[place].life = 1;
	/* The survivor measures itself before it has met anyone. */
	spawn(SURVIVOR);
	EVENTUALLY(board->of[SURVIVOR].offer[SURVIVOR + 1]);
	for (int place = SURVIVOR + 1; place < CROWD; place++)
		spawn(place);
	expect_traffic(NOBODY, 1);
}

static void disperse_crowd(void)
{
	char pattern[80];
	int status;

	doing("ending");
	snprintf(pattern, sizeof(pattern), "%s/*", fabric);
	CHECK(count_files(pattern) <= CROWD + 2);
	for (int place = SURVIVOR + 1; place < CROWD; place++)
		signal_member(place, SIGKILL);
	board->over = true;
	CHECK_EQ(waitpid(members[SURVIVOR], &status, 0), members[SURVIVOR]);
	CHECK_EQ(status, 0);
	FAILS_WITH(access(fabric, F_OK), -1, ENOENT);
}

/* Mostly the one that is running, since the others tend to be between two verbs. */
static int pick(void)
{
	usleep(random_below(2000));
	return random_below(4) ? board->latest : (int)random_below(CROWD);
}

/* Returns how many of the kills found their victim in a verb. */
static int soak(int kills)
{
	int in_verb = 0;

	gather_crowd();
	for (int done = 1; done <= kills; done++) {
		int stopped = random_below(4) ? NOBODY : pick(), victim;

		doing("at kill %d", done);
		if (stopped != NOBODY)
			signal_member(stopped, SIGSTOP);
		victim = pick();
		if (victim == SURVIVOR)
			victim = 1 + random_below(CROWD - 1);
		signal_member(victim, SIGKILL);
		in_verb += atomic_exchange(&board->of[victim].in_verb, false);
		spawn(victim);
		if (stopped != NOBODY)
			signal_member(stopped, SIGCONT);
		if (done % 10 == 0)
			expect_traffic(NOBODY, 1);
	}
	disperse_crowd();
	return in_verb;
}

CASE(thousand_kills, "atomics srq-atomics ud direct-atomics")
{
	CHECK(soak(1000) > 0);
}

/* The members all have the same process ids, so using one of those would hit the wrong process. */
CASE(in_containers, "atomics")
{
	need_shm0();
	need_lab();
	OK(unshare(CLONE_NEWNS));
	OK(mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL));
	OK(mount("none", "/dev/shm", "tmpfs", 0, "size=64m"));
	CHECK((home = open("/proc/self/ns/pid", O_RDONLY)) >= 0);
	soak(10);
}

/* Enough arrives meanwhile to use each shared receive twice. */
CASE(stopped_member_holds_up_no_other, "rc srq ud")
{
	gather_crowd();
	for (int in_verb = 0; in_verb < 20;) {
		int stopped = pick();

		signal_member(stopped, SIGSTOP);
		if (board->of[stopped].in_verb) {
			doing("at stop %d", ++in_verb);
			expect_traffic(stopped, 2 * RECEIVES / (CROWD - 1) + 1);
		}
		signal_member(stopped, SIGCONT);
	}
	disperse_crowd();
}
