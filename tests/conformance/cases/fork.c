/* Fork support. Without netlink the library cannot learn that the kernel copies pinned pages. */
#include "fixture/newer.h"
#include "fixture/shm.h"
#include "fixture/work.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { PAGES = 4 };

static uint8_t *protected_pages(void)
{
	need_kernel_device();
	CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_DISABLED);
	OK(ibv_fork_init());
	CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_ENABLED);
	context();
	return memset(new_pages(PAGES * page_size()), 1, PAGES * page_size());
}

/* A letter for each page: 'y' if a child has it. */
static const char *inherited(uint8_t *pages)
{
	char *answer = scratch(PAGES + 1);
	int pipe_ends[2];
	pid_t child;

	OK(pipe(pipe_ends));
	CHECK((child = fork()) >= 0);
	if (!child) {
		unsigned char resident;

		for (int i = 0; i < PAGES; i++)
			answer[i] = mincore(pages + i * page_size(), 1, &resident) ? '-' : 'y';
		CHECK_EQ(write(pipe_ends[1], answer, PAGES), PAGES);
		pause();
	}
	close(pipe_ends[1]);
	CHECK_EQ(read(pipe_ends[0], answer, PAGES), PAGES);
	close(pipe_ends[0]);
	OK(kill(child, SIGKILL));
	CHECK_EQ(waitpid(child, NULL, 0), child);
	return answer;
}

CASE(regions_are_withheld_and_counted, "nonetlink", "plain hugepages")
{
	size_t page = page_size();
	struct ibv_mr *first, *second;
	uint8_t *pages;

	if (variant("hugepages"))
		OK(setenv("RDMAV_HUGEPAGES_SAFE", "1", 1));
	pages = protected_pages();
	first = OWN(ibv_reg_mr(new_pd(), pages + page - 1, 2, 0));
	CHECK_STR(inherited(pages), "--yy");
	second = OWN(ibv_reg_mr(new_pd(), pages + page, 2 * page, 0));
	CHECK_STR(inherited(pages), "---y");
	release(first);
	CHECK_STR(inherited(pages), "y--y");
	release(second);
	CHECK_STR(inherited(pages), "yyyy");
}

CASE(partly_unmapped_region, "nonetlink")
{
	uint8_t *pages = protected_pages();
	struct ibv_mr *mr = OWN(ibv_reg_mr(new_pd(), pages, PAGES * page_size(), IBV_ACCESS_LOCAL_WRITE));

	CHECK_STR(inherited(pages), "----");
	OK(munmap(pages + page_size(), page_size()));
	release(mr);
	CHECK_STR(inherited(pages), "y-yy");
}

CASE(failed_registration_withholds_nothing, "nonetlink")
{
	uint8_t *pages = protected_pages();

	CHECK(!ibv_reg_mr(new_pd(), pages, PAGES * page_size(), IBV_ACCESS_REMOTE_WRITE));
	CHECK_STR(inherited(pages), "yyyy");
}

CASE(ranges, "nonetlink")
{
	LOOK_UP(int, ibv_dontfork_range, "IBVERBS_1.1", void *, size_t);
	LOOK_UP(int, ibv_dofork_range, "IBVERBS_1.1", void *, size_t);
	uint8_t *pages = protected_pages(), *third = pages + 2 * page_size();

	OK(ibv_dontfork_range(third, 1));
	OK(ibv_dontfork_range(third + 100, 1));
	OK(ibv_dontfork_range(pages, 0));
	OK(ibv_dofork_range(third, 1));
	CHECK_STR(inherited(pages), "yy-y");
	OK(ibv_dofork_range(third + 100, 1));
	CHECK_STR(inherited(pages), "yyyy");
}

CASE(too_late, "nonetlink")
{
	need_kernel_device();
	new_end((struct shape){});
	CHECK_EQ(ibv_fork_init(), EINVAL);
	CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_DISABLED);
}

CASE(from_the_environment, "nonetlink", "rdmav ibv zero")
{
	OK(setenv(variant("ibv") ? "IBV_FORK_SAFE" : "RDMAV_FORK_SAFE", variant("zero") ? "0" : "1", 1));
	need_kernel_device();
	CHECK_EQ(ibv_is_fork_initialized(), variant("zero") ? IBV_FORK_DISABLED : IBV_FORK_ENABLED);
}

CASE(copy_on_fork_needs_nothing)
{
	uint8_t *pages = new_pages(PAGES * page_size());

	NEED(ibv_is_fork_initialized() == IBV_FORK_UNNEEDED, "the kernel reports no copy-on-fork");
	OK(ibv_fork_init());
	CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
	OWN(ibv_reg_mr(new_pd(), pages, PAGES * page_size(), IBV_ACCESS_LOCAL_WRITE));
	CHECK_STR(inherited(pages), "yyyy");
}

/* shm0 pins nothing in the kernel, so a child has all of its parent's memory, whatever was asked. */
CASE(shm0_withholds_nothing, "nonetlink", "call rdmav ibv late")
{
	uint8_t *pages = new_pages(PAGES * page_size());

	if (variant("call"))
		OK(ibv_fork_init());
	else if (!variant("late"))
		OK(setenv(variant("ibv") ? "IBV_FORK_SAFE" : "RDMAV_FORK_SAFE", "1", 1));
	need_shm0();
	OWN(ibv_reg_mr(new_pd(), pages, PAGES * page_size(), IBV_ACCESS_LOCAL_WRITE));
	OK(ibv_fork_init());
	CHECK_STR(inherited(pages), "yyyy");
	if (access("/sys/class/infiniband_verbs", F_OK) && access("/dev/infiniband", F_OK))
		CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
}

/* The parent writes to its buffers while a child lives, and its connection outlasts the child. */
CASE(parent_goes_on)
{
	struct end *a;
	int gate[2];
	pid_t child;

	OK(ibv_fork_init());
	a = connected_pair((struct shape){});
	OK(pipe(gate));
	CHECK((child = fork()) >= 0);
	close(gate[!child]);
	if (!child) {
		CHECK_EQ(read(gate[0], gate, 1), 0);
		execlp("true", "true", NULL);
		FAIL("exec: %m");
	}
	for (int round = 0; round < 2; round++) {
		refill(a, 0, a->size);
		refill(a->peer, 0, a->size);
		FOR_EACH_OPCODE(opcode, a)
			move(a, opcode, 9000 * opcode, 9000 * opcode, 9000);
		if (!round) {
			close(gate[1]);
			CHECK_EQ(waitpid(child, NULL, 0), child);
		}
	}
}
