/*
 * Prints the transcript of every case, or of those named, on whichever libibverbs is loaded.
 *
 *   differential rdma-core|ours SEED TRIALS [CASE...]
 *
 * It makes a folder for each case in the current one, which should be empty.
 */
#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "harness/intended.h"
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define SECONDS_FOR_A_TRIAL 10

bool on_rdma_core;
const struct test_case *current_case;
static struct test_case *cases, **last_case = &cases;

void register_case(struct test_case *test)
{
	*last_case = test;
	last_case = &test->next;
}

void give_up(const char *file, int line, const char *condition)
{
	printf("%s:%d: not %s: %m\n", file, line, condition);
	exit(1);
}

static void run_trials(uint64_t seed, unsigned int trials)
{
	REQUIRE(!mkdir(current_case->name, 0700) && !chdir(current_case->name));
	start_kernel();
	start_provider();
	for (unsigned int trial = 0; trial < trials; trial++) {
		printf("== %s %u\n", current_case->name, trial);
		fflush(stdout);
		alarm(SECONDS_FOR_A_TRIAL);
		start_trial_numbers(seed, current_case->name, trial);
		clear_arena();
		choose_kernel();
		choose_driver_data();
		if (!current_case->bare)
			open_context();
		current_case->body();
		close_context();
	}
}

static bool is_wanted(const char *name, char **names)
{
	for (char **wanted = names; *wanted; wanted++)
		if (!strcmp(*wanted, name))
			return true;
	return !*names;
}

int main(int argc, char **argv)
{
	Dl_info library;
	int status;

	REQUIRE(argc >= 4 && dladdr(private_symbol("execute_ioctl"), &library));
	on_rdma_core = !strcmp(argv[1], "rdma-core");
	printf("%s\n", library.dli_fname);

	for (current_case = cases; current_case; current_case = current_case->next) {
		if (!is_wanted(current_case->name, argv + 4))
			continue;
		fflush(stdout);
		if (!fork()) {
			run_trials(strtoull(argv[2], NULL, 0), atoi(argv[3]));
			return 0;
		}
		REQUIRE(wait(&status) > 0);
		if (status)
			printf("\nthe case ended early, with status %#x\n", status);
	}
	return 0;
}
