/* A device is a guest in the program's process: descriptors, threads and signals are the program's. */
#include "fixture/shm.h"
#include "fixture/work.h"

#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>

static bool is_closed(int fd)
{
	return variant((const char *[]){ "stdin", "stdout", "stderr" }[fd]);
}

/* A program that was started with `>&-` still prints, and those bytes must go nowhere. */
CASE(closed_standard_descriptors, "stdin stdout stderr stdout-stderr stdin-stdout-stderr")
{
	struct end *a;

	for (int fd = 0; fd < 3; fd++)
		if (is_closed(fd))
			close(fd);
	a = connected_pair((struct shape){ .channel = true });
	for (int fd = 0; fd < 3; fd++) {
		/* A kernel device's descriptors take those numbers, and refuse the text. */
		if (is_closed(fd) && !is_kernel_device())
			FAILS_WITH(fcntl(fd, F_GETFD), -1, EBADF);
		for (int line = 0; fd && is_closed(fd) && line < 100; line++)
			CHECK(dprintf(fd, "line %d of an ordinary program's log\n", line) < 0);
	}
	FOR_EACH_OPCODE(opcode, a)
		move(a, opcode, 0, 0, 1000);
	expect_no_event();
}

/*
 * A context's descriptors are the ones that it shows. Daemons close all others that they do not
 * know of, and then open files under the same numbers.
 */
CASE(unknown_descriptors_are_closed, "rc rc-2p rc-2p-hot rc-2p-novm ud-2p")
{
	enum { FILES = 16, MOST = 1024 };
	bool known[MOST];
	struct end *a, *b;
	int files[FILES];

	a = lay_out((struct shape){ .channel = true });
	b = lay_out((struct shape){});
	a->here = !variant("2p") || split_process();
	b->here = !variant("2p") || !a->here;
	for (int fd = 0; fd < MOST; fd++)
		known[fd] = fcntl(fd, F_GETFD) >= 0;
	need_ib_transport();
	equip_pair(a, b);
	for (int fd = 0; fd < MOST; fd++)
		if (!known[fd] && fd != context()->cmd_fd && fd != context()->async_fd &&
		    !(a->here && fd == a->channel->fd))
			close(fd);
	for (int i = 0; i < FILES; i++)
		files[i] = fileno(tmpfile());
	connect_ends(a);
	if (a->here)
		OK(ibv_req_notify_cq(a->recv_cq, false));
	FOR_EACH_OPCODE(opcode, a)
		move(b, opcode, 0, 0, at_most(a, opcode, 20000));
	if (a->here)
		CHECK(readable_within(a->channel->fd, PROMPT_MS));
	region(b, 0, b->size, full_access());
	for (int i = 0; i < FILES; i++) {
		struct stat status;

		CHECK(!fstat(files[i], &status) && S_ISREG(status.st_mode) && !status.st_size);
	}
}

static void *work_for_a_while(void *unused)
{
	sleep_ms(QUIET_MS);
	return unused;
}

/* Servers whose main starts the workers and calls pthread_exit end with the last of those. */
CASE(process_ends_with_its_last_thread, "alone worker", "rc rc-hot")
{
	pid_t child;
	int status;

	CHECK((child = fork()) >= 0);
	if (!child) {
		pthread_t worker;

		alarm(2 * WAIT_MS / 1000);
		move(connected_pair((struct shape){}), IBV_WR_SEND, 0, 0, 100);
		if (variant("worker"))
			OK(pthread_create(&worker, NULL, work_for_a_while, NULL));
		pthread_exit(NULL);
	}
	for (int64_t deadline = now_ms() + WAIT_MS; !waitpid(child, &status, WNOHANG); sleep_ms(1))
		if (now_ms() > deadline && !kill(child, SIGKILL))
			FAIL("the process outlives its last thread");
	CHECK_EQ(status, 0);
}

static pthread_t main_thread;

static void *serve_after_main(void *argument)
{
	struct end *a = argument;

	if (a->peer->here)
		OK(pthread_join(main_thread, NULL));
	meet();
	FOR_EACH_OPCODE(opcode, a) {
		move(a, opcode, 0, 0, 20000);
		move(a->peer, opcode, 100, 100, 20000);
	}
	finish_case();
}

/* Its memory stays within reach although the thread that the process is named after has gone. */
CASE(traffic_outlives_the_main_thread, "2p 2p-novm")
{
	struct end *a = connected_pair((struct shape){});
	pthread_t worker;

	if (a->here)
		serve_after_main(a);
	main_thread = pthread_self();
	OK(pthread_create(&worker, NULL, serve_after_main, a));
	pthread_exit(NULL);
}

/* Programs that hold keys clear PR_SET_DUMPABLE, and so does the kernel when one gives up root. */
CASE(not_dumpable, "rc rc-hot rc-srq xrc uc ud", "2p-nodump")
{
	struct end *a = connected_pair((struct shape){});

	FOR_EACH_OPCODE(opcode, a)
		for (uint32_t length = 8; length <= at_most(a, opcode, 32768); length *= 8)
			move(a, opcode, length, 24, length);
	if (supports(a, IBV_WR_ATOMIC_FETCH_AND_ADD))
		move(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 8);
}

/*
 * A host that keeps one user's processes apart is not got round by handing the peer a descriptor
 * for all memory. Each process only lists its own descriptors, those of every thread.
 */
CASE(peer_gets_no_descriptor_for_all_memory, "2p 2p-novm")
{
	struct end *a = connected_pair((struct shape){});
	glob_t found;

	FOR_EACH_OPCODE(opcode, a) {
		move(a, opcode, 0, 0, 20000);
		move(a->peer, opcode, 0, 0, 20000);
	}
	OK(glob("/proc/self/task/*/fd/*", GLOB_NOSORT, NULL, &found));
	for (char **path = found.gl_pathv; *path; path++) {
		char target[128] = "";
		int owner;

		if (readlink(*path, target, sizeof(target) - 1) > 0 && !strcmp(basename(target), "mem") &&
		    sscanf(target, "/proc/%d/", &owner) == 1 && owner != getpid())
			FAIL("the process holds %s", target);
	}
	globfree(&found);
	meet();
}

/* A signal that the program blocks, in order to wait for it, is not taken by some other thread. */
CASE(signals_are_the_programs, "rc rc-hot")
{
	static const int numbers[] = { SIGTERM, SIGINT, SIGHUP, SIGPIPE, SIGUSR1, SIGCHLD, SIGXFSZ };
	struct sigaction before[COUNT(numbers)], after;
	sigset_t one;

	for (size_t i = 0; i < COUNT(numbers); i++)
		OK(sigaction(numbers[i], NULL, &before[i]));
	move(connected_pair((struct shape){}), IBV_WR_SEND, 0, 0, 100);
	for (size_t i = 0; i < COUNT(numbers); i++) {
		OK(sigaction(numbers[i], NULL, &after));
		CHECK(after.sa_handler == before[i].sa_handler);
		OK(sigemptyset(&one) || sigaddset(&one, numbers[i]));
		OK(pthread_sigmask(SIG_BLOCK, &one, NULL));
		OK(kill(getpid(), numbers[i]));
		CHECK_EQ(sigtimedwait(&one, NULL, &(struct timespec){ .tv_sec = 1 }), numbers[i]);
	}
}

/* A daemon opens its device first, and then confines itself. Its peer has new regions later. */
CASE(confines_itself, "setuid chroot", "2p")
{
	struct end *a;
	struct ibv_send_wr *wr;
	struct ibv_mr *late = NULL;

	NEED(!geteuid(), "needs root");
	a = connected_pair((struct shape){});
	if (!a->here)
		OK(variant("setuid") ? setuid(65534) : chroot("/proc/sys"));
	for (int count = 0; count < 1000; count++)
		late = region(a, 0, 8, full_access());
	wr = request(a->peer, IBV_WR_RDMA_WRITE, 0, 0, 8);
	aim(wr, (uintptr_t)a->buffer, late->rkey);
	transfer(a->peer, wr, NULL);
}

static struct ibv_mr *spare;

static void clean_up_and_exit(int signal)
{
	(void)signal;
	_exit(ibv_dereg_mr(spare));
}

/* That is not safe in a handler, but it is what programs do on SIGINT, and on an adapter it works. */
CASE(handler_deregisters_during_a_post)
{
	pid_t child;
	int status;

	CHECK((child = fork()) >= 0);
	if (!child) {
		struct end *a = connected_pair((struct shape){ .size = 1 << 20 });
		struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, a->size);

		spare = region(a, 0, 8, 0);
		alarm(WAIT_MS / 1000);
		signal(SIGPROF, clean_up_and_exit);
		OK(setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_usec = 1 }, NULL));
		for (;;) {
			post(a, wr);
			expect_done(a, wr, IBV_WC_SUCCESS);
		}
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, 0);
}
