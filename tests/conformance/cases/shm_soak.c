/* A crowd on shm0 whose members are killed and stopped at random moments. */
#include "fixture/crowd.h"
#include "fixture/network.h"
#include "fixture/process.h"
#include "fixture/random.h"
#include "fixture/shm.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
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
	uint32_t life = board->of[place].life;
	pid_t child;

	if (home >= 0)
		OK(unshare(CLONE_NEWPID));
	CHECK((child = fork()) >= 0);
	if (!child) {
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		live_in_crowd(board, place, life);
		finish_case();
	}
	if (home >= 0)
		OK(setns(home, CLONE_NEWPID));
	members[place] = child;
}

static void signal_member(int place, int signal)
{
	int status;

	if (signal == SIGKILL) {
		board->of[place].fatal = board->of[place].life;
		board->of[place].life++;
	}
	board->of[place].stopped = signal == SIGSTOP;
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
	if (variant("direct") || variant("private"))
		OK(setenv("IBVRS_SHM_DIRECT", variant("direct") ? "1" : "0", 1));
	board = shared_memory(sizeof(*board));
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

/* Kills a member, and starts another. True if it died in a verb. */
static bool replace(int victim)
{
	bool in_verb;

	signal_member(victim, SIGKILL);
	in_verb = atomic_exchange(&board->of[victim].in_verb, false);
	for (int other = 0; other < CROWD; other++)
		board->of[victim].independent[other] = false;
	spawn(victim);
	return in_verb;
}

static int pick_victim(void)
{
	int victim = pick();

	return victim == SURVIVOR ? 1 + (int)random_below(CROWD - 1) : victim;
}

/* Returns how many of the kills found their victim in a verb. */
static int soak(int kills)
{
	int in_verb = 0;

	gather_crowd();
	for (int done = 1; done <= kills; done++) {
		int stopped = random_below(4) ? NOBODY : pick();

		doing("at kill %d", done);
		if (stopped != NOBODY)
			signal_member(stopped, SIGSTOP);
		in_verb += replace(pick_victim());
		if (stopped != NOBODY)
			signal_member(stopped, SIGCONT);
		if (done % 10 == 0)
			expect_traffic(NOBODY, 1);
	}
	disperse_crowd();
	return in_verb;
}

CASE(thousand_kills, "rc srq ud direct")
{
	CHECK(soak(1000) > 0);
}

/* The members all have the same process ids, so using one of those would hit the wrong process. */
CASE(in_containers, "rc")
{
	need_shm0();
	need_lab();
	OK(unshare(CLONE_NEWNS));
	OK(mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL));
	OK(mount("none", "/dev/shm", "tmpfs", 0, "size=64m"));
	CHECK((home = open("/proc/self/ns/pid", O_RDONLY)) >= 0);
	soak(10);
}

/* The stopped member still answers each of the others, unless that one waits for a receive. */
static void expect_answers(int stopped)
{
	for (int from = 0; from < CROWD; from++) {
		struct notice *member = &board->of[from];
		uint64_t before = member->succeeded[stopped];

		if (from != stopped)
			EVENTUALLY(member->succeeded[stopped] > before + 1 || !member->independent[stopped]);
	}
}

/* The others tear down their links to the stopped member, whose requests are still in flight. */
static void expect_teardown(int stopped)
{
	board->of[stopped].life++;
	for (int member = 0; member < CROWD; member++)
		if (member != stopped)
			EVENTUALLY(has_offered(board, member, stopped));
}

/*
 * During each stop all the others go on, among themselves and with the stopped member. During some
 * they also end their links to it, or meet a newcomer, who may be stopped next while it sets up.
 */
CASE(stops, "20 1000", "rc private direct srq xrc uc ud")
{
	int stops = variant("1000") ? 1000 : 20, in_verb = 0, newcomer = NOBODY;

	gather_crowd();
	for (int done = 1; done <= stops; done++) {
		int stopped = newcomer == NOBODY ? pick() : newcomer, victim;

		doing("at stop %d", done);
		signal_member(stopped, SIGSTOP);
		in_verb += board->of[stopped].in_verb;
		expect_answers(stopped);
		if (done % 10 == 3)
			expect_teardown(stopped);
		if (done % 10 == 6 && (victim = pick_victim()) != stopped)
			replace(victim);
		/* Now and then, enough to use each shared receive twice. */
		expect_traffic(stopped, done % 10 ? 1 : 2 * RECEIVES / (CROWD - 1) + 1);
		signal_member(stopped, SIGCONT);
		newcomer = NOBODY;
		if (done % 10 == 8) {
			replace(newcomer = pick_victim());
			usleep(random_below(3000));
		}
	}
	expect_traffic(NOBODY, 1);
	disperse_crowd();
	CHECK(in_verb > 0 || stops < 1000);
}
