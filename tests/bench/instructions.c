/*
 * Counts what each call of the data path costs on an emulated adapter, by stepping through it.
 *
 * It prints a line for each: instructions, locked operations, fences and its name. A figure is the
 * median of CALLS, from the loading of the arguments to the return.
 */
#include <infiniband/efadv.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { CALLS = 15, SIZE = 256, SMALL = 32, MANY = 16, QKEY = 7 };
enum { NOTHING, SEND, INLINE, BUILT, RECEIVE, SENT, RECEIVED, SMALL_RECEIVED, MANY_SENT, NONE, MEASURES };
enum { INSTRUCTIONS, LOCKED, FENCES, KINDS };

static const char *const names[] = {
	"", "ibv_post_send", "ibv_post_send, inline", "ibv_wr_*", "ibv_post_recv", "poll of a send",
	"poll of a receive", "poll of a 32-byte receive", "poll of 16 sends", "poll of none",
};
static volatile struct { int measure, counting; } *marks;

#define COUNTED(which, call) ({                 \
	marks->measure = which;                 \
	raise(SIGUSR1);                         \
	marks->counting = 1;                    \
	__asm__ volatile("" ::: "memory");      \
	int result_ = call;                     \
	__asm__ volatile("" ::: "memory");      \
	marks->counting = 0;                    \
	result_;                                \
})

/* RC, or on EFA SRD. */
static struct ibv_qp *create(struct ibv_pd *pd, struct ibv_cq *cq, bool is_efa)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 64, 64, 2, 2, SMALL }, .pd = pd,
		.qp_type = is_efa ? IBV_QPT_DRIVER : IBV_QPT_RC, .send_ops_flags = IBV_QP_EX_WITH_SEND,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	struct efadv_qp_init_attr srd = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	struct ibv_qp *qp = is_efa ? efadv_create_qp_ex(pd->context, &init, &srd, sizeof(srd)) :
				     ibv_create_qp_ex(pd->context, &init);

	MUST(qp);
	return qp;
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer, bool is_efa)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num,
		.ah_attr = { .dlid = 1, .port_num = 1 },
	};
	const int masks[][2] = {
		[IBV_QPS_INIT] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
				   IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY },
		[IBV_QPS_RTR] = { IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER },
		[IBV_QPS_RTS] = { IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				  IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_SQ_PSN },
	};

	while (attr.qp_state++ < IBV_QPS_RTS)
		MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state][is_efa]));
}

static inline int build(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t peer, const struct ibv_sge *sge)
{
	ibv_wr_start(qp);
	qp->wr_id = 1;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	if (ah)
		ibv_wr_set_ud_addr(qp, ah, peer, QKEY);
	ibv_wr_set_sge(qp, sge->lkey, sge->addr, sge->length);
	return ibv_wr_complete(qp);
}

/* The emulator does all work before it answers a command. */
static bool settle(struct ibv_qp *qp)
{
	return !ibv_query_qp(qp, &(struct ibv_qp_attr){}, IBV_QP_STATE, &(struct ibv_qp_init_attr){});
}

static void make_calls(void)
{
	static char memory[2 * SIZE];
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	bool is_efa = strstr(context->device->name, "efa");
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *sent = ibv_create_cq(context, 64, NULL, NULL, 0);
	struct ibv_cq *received = ibv_create_cq(context, 64, NULL, NULL, 0);
	struct ibv_qp *a = create(pd, sent, is_efa), *b = create(pd, received, is_efa);
	struct ibv_qp_ex *builder = ibv_qp_to_qp_ex(a);
	uint32_t key = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE)->lkey;
	struct ibv_sge from = { (uintptr_t)memory, SIZE, key }, small = { from.addr, SMALL, key };
	struct ibv_sge to = { from.addr + SIZE, SIZE, key };
	struct ibv_send_wr plain = {
		.sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { NULL, b->qp_num, QKEY },
	}, inlined, *bad;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1 };
	struct ibv_wc wc[MANY];

	MUST(!ibv_query_gid(context, 1, 0, &path.grh.dgid));
	MUST(!is_efa || (plain.wr.ud.ah = ibv_create_ah(pd, &path)));
	connect_to(a, b, is_efa);
	connect_to(b, a, is_efa);
	inlined = plain;
	inlined.sg_list = &small;
	inlined.send_flags |= IBV_SEND_INLINE;
	for (int call = 0; call < CALLS; call++) {
		COUNTED(NOTHING, 0);
		MUST(!COUNTED(RECEIVE, ibv_post_recv(b, &receive, &bad_receive)));
		for (int i = 0; i < MANY; i++)
			MUST(!ibv_post_recv(b, &receive, &bad_receive));
		MUST(!COUNTED(SEND, ibv_post_send(a, &plain, &bad)) && settle(a));
		MUST(!COUNTED(INLINE, ibv_post_send(a, &inlined, &bad)) && settle(a));
		MUST(!COUNTED(BUILT, build(builder, plain.wr.ud.ah, plain.wr.ud.remote_qpn, &from)));
		for (int i = 2; i < MANY; i++)
			MUST(!ibv_post_send(a, &plain, &bad));
		MUST(settle(a) && COUNTED(SENT, ibv_poll_cq(sent, 1, wc)) == 1 && !wc->status);
		MUST(COUNTED(MANY_SENT, ibv_poll_cq(sent, MANY, wc)) == MANY);
		MUST(COUNTED(RECEIVED, ibv_poll_cq(received, 1, wc)) == 1 && wc->byte_len == SIZE);
		MUST(COUNTED(SMALL_RECEIVED, ibv_poll_cq(received, 1, wc)) == 1 && wc->byte_len == SMALL);
		MUST(ibv_poll_cq(received, MANY, wc) == MANY - 1 && !COUNTED(NONE, ibv_poll_cq(sent, 1, wc)));
	}
}

/* An exchange with memory is locked without a prefix. */
static void classify(pid_t child, int counts[KINDS])
{
	long address = ptrace(PTRACE_PEEKUSER, child, offsetof(struct user_regs_struct, rip), 0);
	long word = ptrace(PTRACE_PEEKTEXT, child, address, 0);
	const unsigned char *code = (void *)&word;

	while (*code == 0x66 || (*code & 0xf0) == 0x40)
		code++;
	counts[LOCKED] += code[0] == 0xf0 || ((code[0] & 0xfe) == 0x86 && code[1] < 0xc0);
	counts[FENCES] += code[0] == 0x0f && code[1] == 0xae && code[2] >= 0xe8;
	counts[INSTRUCTIONS]++;
}

static void step_through(pid_t child, int counts[KINDS])
{
	int status;

	while (!counts[INSTRUCTIONS] || marks->counting) {
		MUST(!ptrace(PTRACE_SINGLESTEP, child, 0, 0) && waitpid(child, &status, 0) == child);
		MUST(WIFSTOPPED(status) && WSTOPSIG(status) == SIGTRAP);
		if (marks->counting)
			classify(child, counts);
	}
}

static int by_instructions(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

int main(void)
{
	static int counts[MEASURES][CALLS][KINDS], taken[MEASURES];
	int status;
	pid_t child;

	marks = mmap(NULL, sizeof(*marks), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (!(child = fork())) {
		MUST(!ptrace(PTRACE_TRACEME, 0, 0, 0));
		make_calls();
		return 0;
	}
	while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
		int measure = marks->measure, signal = WSTOPSIG(status);

		if (signal == SIGUSR1)
			step_through(child, counts[measure][taken[measure]++]);
		ptrace(PTRACE_CONT, child, 0, signal == SIGUSR1 ? 0 : signal);
	}
	MUST(WIFEXITED(status) && !WEXITSTATUS(status));
	for (int measure = 0; measure < MEASURES; measure++) {
		const int *median = counts[measure][CALLS / 2];

		qsort(counts[measure], CALLS, sizeof(**counts), by_instructions);
		if (measure != NOTHING)
			printf("%d %d %d %s\n", median[INSTRUCTIONS] - counts[NOTHING][CALLS / 2][INSTRUCTIONS],
			       median[LOCKED], median[FENCES], names[measure]);
	}
}
