/* What this project's library says on stderr. Other libraries skip these. */
#include "fixture/cm.h"
#include "fixture/memlock.h"
#include "fixture/network.h"
#include "fixture/target.h"
#include "fixture/task.h"
#include "fixture/work.h"
#include "harness/subject.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <sys/mman.h>

static bool library_reads(const char *variable)
{
	int file = open(library_path(), O_RDONLY);
	off_t size = lseek(file, 0, SEEK_END);
	void *image = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
	bool found = image != MAP_FAILED && memmem(image, size, variable, strlen(variable));

	munmap(image, size);
	close(file);
	return found;
}

static void listen_at(const char *level)
{
	NEED(library_reads("IBVRS_LOG"), "needs libibverbs-rs");
	OK(level ? setenv("IBVRS_LOG", level, 1) : unsetenv("IBVRS_LOG"));
	CHECK_EQ(dup2(memfd_create("stderr", 0), STDERR_FILENO), STDERR_FILENO);
}

static off_t heard;

/* All that has been said and not yet taken by said(). */
static char *peek(void)
{
	static char text[16384];
	ssize_t length = pread(STDERR_FILENO, text, sizeof(text) - 1, heard);

	CHECK(length >= 0);
	text[length] = 0;
	return text;
}

static char *said(void)
{
	char *text = peek();

	heard += strlen(text);
	return text;
}

/* Skips what a C provider adds to a call: the lines of its commands, and those of its own log. */
static char *without_the_providers(char *text)
{
	char *out = text, *rest = text;

	while (*rest) {
		size_t length = strcspn(rest, "\n") + !!strchr(rest, '\n');
		char *line = strndupa(rest, length);

		if (fnmatch("ibvrs: @(ibv_cmd_*|ibv_do?(nt)fork_range*|execute_ioctl*|+([!: ]): +([!: ]):+([0-9]): *)", line,
			    FNM_EXTMATCH))
			out = mempcpy(out, line, length);
		rest += length;
	}
	*out = 0;
	return text;
}

/* Exactly one line was said, and it matches the shell pattern. */
PRINTF(1) static void expect_line(const char *format, ...)
{
	char pattern[256], *text = without_the_providers(said()), *end = strchr(text, '\n');
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(pattern, sizeof(pattern), format, arguments);
	va_end(arguments);
	if (end && !end[1])
		*end = 0;
	if (!end || *end || fnmatch(pattern, text, 0)) {
		while ((end = strchr(text, '\n')))
			*end = '|';
		FAIL("said \"%s\", not \"%s\"", text, pattern);
	}
}

static struct end *end_in(enum ibv_qp_state state)
{
	struct end *end;

	listen_at("warn");
	need_ib_transport();
	end = new_end((struct shape){});
	bring_up_to(end, state);
	CHECK_STR(without_the_providers(said()), "");
	return end;
}

/* Gives the required attributes, with those in `flipped` added or left out. */
static int try_step(struct end *end, enum ibv_qp_state state, int flipped)
{
	return try_move_to(end, state, required_attributes(end->type, state) ^ flipped);
}

CASE(missing_attributes)
{
	struct end *end = end_in(IBV_QPS_RESET);

	CHECK_EQ(try_step(end, IBV_QPS_INIT, IBV_QP_PORT), EINVAL);
	expect_line("ibvrs: ibv_modify_qp: *IBV_QP_PORT* (EINVAL)");
	bring_up_to(end, IBV_QPS_RTR);
	CHECK_EQ(try_step(end, IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_SQ_PSN), EINVAL);
	expect_line("ibvrs: ibv_modify_qp: *IBV_QP_TIMEOUT*IBV_QP_SQ_PSN* (EINVAL)");
}

CASE(forbidden_attribute)
{
	struct end *end = end_in(IBV_QPS_RESET);

	CHECK_EQ(try_step(end, IBV_QPS_INIT, IBV_QP_QKEY), EINVAL);
	expect_line("ibvrs: ibv_modify_qp: *IBV_QP_QKEY* (EINVAL)");
}

CASE(roce_path, "nogrh emptygid")
{
	struct end *end = end_in(IBV_QPS_INIT);

	NEED(is_roce(), "needs RoCE");
	end->attr.ah_attr.is_global = variant("emptygid");
	end->attr.ah_attr.grh.sgid_index = last_gid_index();
	CHECK(try_step(end, IBV_QPS_RTR, 0));
	expect_line("ibvrs: ibv_modify_qp: *%s",
		    variant("nogrh") ? "GRH* (EINVAL)" : "GID index* (ENODATA)");
}

CASE(unreachable_gid)
{
	struct end *end;

	listen_at("warn");
	build_network();
	end = end_in(IBV_QPS_INIT);
	end->attr.ah_attr.grh.dgid = gid_from("198.51.100.3");
	CHECK(try_step(end, IBV_QPS_RTR, 0));
	expect_line("ibvrs: ibv_modify_qp: *cannot be reached from GID index* (E*)");
}

CASE(locked_memory)
{
	enum { SIZE = 1234567 };

	listen_at("warn");
	limit_locked_memory(64 << 10);
	CHECK(!ibv_reg_mr(new_pd(), new_pages(SIZE), SIZE, 0));
	CHECK(strstr(peek(), "RLIMIT_MEMLOCK"));
	expect_line("ibvrs: ibv_reg_mr*: *%d* (ENOMEM)", SIZE);
}

CASE(capability, "qp cq srq")
{
	const struct ibv_device_attr *limits;
	struct ibv_srq_init_attr srq = {};
	struct ibv_qp_init_attr qp;

	listen_at("warn");
	NEED(!is_fakehca(), "fakehca enforces no limits");
	limits = &dut()->attr;
	if (variant("qp")) {
		qp = small_qp(IBV_QPT_RC, new_cq(1, NULL));
		qp.cap.max_send_wr = limits->max_qp_wr + 1000;
		CHECK(!ibv_create_qp(new_pd(), &qp));
		expect_line("ibvrs: ibv_create_qp: *max_send_wr*%d* (EINVAL)", limits->max_qp_wr);
	} else if (variant("cq")) {
		CHECK(!ibv_create_cq(context(), limits->max_cqe + 1000, NULL, NULL, 0));
		expect_line("ibvrs: ibv_create_cq: *cqe*%d* (EINVAL)", limits->max_cqe);
	} else {
		NEED(limits->max_srq, "no SRQs");
		srq.attr = (struct ibv_srq_attr){ limits->max_srq_wr + 1000, 1, 0 };
		CHECK(!ibv_create_srq(new_pd(), &srq));
		expect_line("ibvrs: ibv_create_srq: *max_wr*%d* (EINVAL)", limits->max_srq_wr);
	}
}

CASE(trace)
{
	struct ibv_cq *cq;
	struct ibv_wc wc;

	listen_at("trace");
	context();
	CHECK(strstr(said(), "ibvrs: ibv_open_device("));
	cq = new_cq(123, NULL);
	expect_line("ibvrs: ibv_create_cq(*123*)");
	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);
	CHECK_STR(said(), "");
	release(cq);
	expect_line("ibvrs: ibv_destroy_cq(*)");
}

CASE(silent_by_default)
{
	struct end *end;

	listen_at(NULL);
	end = new_end((struct shape){});
	CHECK(!ibv_reg_mr(end->pd, end->buffer, 1, IBV_ACCESS_REMOTE_WRITE));
	CHECK_EQ(ibv_destroy_cq(end->send_cq), EBUSY);
	CHECK_STR(said(), "");
}

/* Said once, after about 3 seconds, while the wait goes on. */
CASE(forgotten_acknowledgements, "comp qp")
{
	struct taken_event events[37];
	struct target target = {};

	listen_at(NULL);
	need_fakehca();
	create_target(&target);
	raise_events(&target, COUNT(events));
	for (size_t i = 0; i < COUNT(events); i++)
		CHECK(take_event(&events[i]));
	start_destroying(&target);
	sleep_ms(1500);
	CHECK_STR(said(), "");
	EVENTUALLY(strchr(peek(), '\n'));
	CHECK(strstr(peek(), variant("comp") ? "ibv_ack_cq_events" : "ibv_ack_async_event"));
	expect_line("ibvrs: *[!0-9]%zu[!0-9]*", COUNT(events));
	if (variant("comp"))
		sleep_ms(3500);
	CHECK(!target.destroyed);
	for (size_t i = 0; i < COUNT(events); i++)
		acknowledge(&events[i]);
	finish_destroying(&target);
	CHECK_STR(said(), "");
}

static void destroy_or_leave(void *id)
{
	OK(variant("ud") ? rdma_leave_multicast(id, parse_address("239.1.2.3")) : rdma_destroy_id(id));
}

CASE(forgotten_cm_event, "rc ud")
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	struct task *waiter;

	listen_at(NULL);
	if (variant("ud")) {
		if (is_kernel_device())
			need_lab();
		NEED(dut()->attr.max_mcast_grp, "no multicast");
		OK(rdma_join_multicast(id = bound_id(own_address()), parse_address("239.1.2.3"), NULL));
	} else {
		struct sockaddr *address = own_address();

		disown(id = new_id());
		OK(rdma_resolve_addr(id, NULL, address, WAIT_MS));
	}
	event = next_event(id->channel);
	waiter = start_task(destroy_or_leave, id);
	sleep_ms(1500);
	CHECK_STR(said(), "");
	EVENTUALLY(strchr(peek(), '\n'));
	expect_line("ibvrs: *rdma_ack_cm_event*");
	CHECK(!waiter->returned);
	OK(rdma_ack_cm_event(event));
	finish_task(waiter);
	CHECK_STR(said(), "");
}
