/* shm0's connection manager leaves the program's descriptors, threads and files to the program. */
#include "fixture/process.h"
#include "fixture/rsocket.h"
#include "fixture/shm.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>

/* Printing to a standard descriptor that was closed reaches nothing of the library's. */
CASE(closed_standard_descriptors, "ids rsockets")
{
	for (int fd = 0; fd < 3; fd++)
		close(fd);
	need_shm0();
	if (variant("ids")) {
		established_link();
	} else {
		struct stream stream = connected_stream();

		check_stream(stream);
		CHECK_EQ(poll_rsocket(stream.far, POLLIN, QUIET_MS), 0);
	}
	for (int fd = 0; fd < 3; fd++)
		FAILS_WITH(fcntl(fd, F_GETFD), -1, EBADF);
}

static void check_untouched(const int *files, int count)
{
	struct stat status;

	for (int i = 0; i < count; i++)
		CHECK(!fstat(files[i], &status) && S_ISREG(status.st_mode) && !status.st_size);
}

/* A listener and its connection to another process have no descriptor but their channel's. */
CASE(unknown_descriptors_are_closed)
{
	enum { FILES = 16, MOST = 1024 };
	bool is_parent = split_process(), known[MOST];
	struct rdma_cm_id *listener, *id;
	int files[FILES];

	for (int fd = 0; fd < MOST; fd++)
		known[fd] = fcntl(fd, F_GETFD) >= 0;
	need_shm0();
	listener = listening_id(own_address());
	known[context()->async_fd] = known[listener->verbs->async_fd] = true;
	for (int fd = 0; fd < MOST; fd++)
		if (!known[fd] && fd != listener->channel->fd && !close(fd))
			FAIL("the library had descriptor %d", fd);
	for (int i = 0; i < FILES; i++)
		files[i] = fileno(tmpfile());
	id = link_between_processes(is_parent, listener);
	meet();
	if (!is_parent)
		pause();
	kill_child();
	await(id, RDMA_CM_EVENT_DISCONNECTED);
	check_untouched(files, FILES);
}

/* As in rdma-core, an rsocket has more descriptors than its own. Losing them costs that rsocket alone. */
CASE(rsockets_outlive_their_descriptors)
{
	enum { FILES = 16, MOST = 1024 };
	int files[FILES], listener;
	bool known[MOST];

	need_shm0();
	for (int fd = 0; fd < MOST; fd++)
		known[fd] = fcntl(fd, F_GETFD) >= 0;
	start_listening(listener = new_rsocket(SOCK_STREAM));
	CHECK_EQ(poll_rsocket(listener, POLLIN, QUIET_MS), 0);
	for (int fd = 0; fd < MOST; fd++)
		if (!known[fd] && fd != listener)
			close(fd);
	for (int i = 0; i < FILES; i++)
		files[i] = fileno(tmpfile());
	FAILS_WITH(raccept(listener, NULL, NULL), -1, EBADF);
	close_rsocket(listener);
	check_stream(connected_stream());
	check_untouched(files, FILES);
}

static struct link last_link;

static void say_goodbye(void)
{
	/* It ends threads of the library's, none of which may call `exit` again. */
	if (variant("ids"))
		OK(ibv_close_device(ibv_open_device(last_link.listener->verbs->device)));
	sleep_ms(QUIET_MS);
	printf(", and handlers");
}

/* As `exit(0)` would: handlers run, streams are flushed, and the fabric's folder goes. */
CASE(process_ends_with_its_last_thread, "ids rsockets")
{
	const char *folder = use_private_fabric();
	FILE *output = tmpfile();
	char text[64] = "";
	pid_t child;
	int status;

	CHECK((child = fork()) >= 0);
	if (!child) {
		CHECK(dup2(fileno(output), STDOUT_FILENO) >= 0);
		if (variant("ids"))
			last_link = established_link();
		else
			check_stream(connected_stream());
		OK(atexit(say_goodbye));
		printf("streams");
		pthread_exit(NULL);
	}
	for (int64_t deadline = now_ms() + WAIT_MS; !waitpid(child, &status, WNOHANG); sleep_ms(1))
		if (now_ms() > deadline && !kill(child, SIGKILL))
			FAIL("the process outlives its last thread");
	CHECK_EQ(status, 0);
	CHECK(pread(fileno(output), text, sizeof(text) - 1, 0) >= 0);
	CHECK_STR(text, "streams, and handlers");
	FAILS_WITH(access(folder, F_OK), -1, ENOENT);
}

/* Watching for the death of a peer takes no processor time. */
CASE(idle_connection_sleeps)
{
	bool is_parent = split_process();

	need_shm0();
	link_between_processes(is_parent, listening_id(own_address()));
	meet();
	expect_idle();
	meet();
}

CASE(umask, "0177 0777", "noroot")
{
	bool is_parent;

	use_private_fabric();
	umask(variant("0177") ? 0177 : 0777);
	is_parent = split_process();
	link_between_processes(is_parent, listening_id(own_address()));
	meet();
}
