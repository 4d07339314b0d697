/*
 * Random requests between two QPs of an emulated adapter, the same for a seed under any provider.
 *
 *   requests rc|uc|ud|srd SEED
 *
 * It prints each result. After each step it queries a QP, which the emulator answers once it has
 * done all work, with the doorbells in its trace.
 */
#include <infiniband/efadv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { STEPS = 1500, CHAIN = 3, SGES = 2, SIZE = 1 << 16, PIECE = 300, QKEY = 7, GRH = 40 };

static struct ibv_context *context;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_ah *ah;
static struct ibv_qp *sender, *receiver;
static struct ibv_qp_ex *builder;
static struct ibv_qp_cap cap;
static enum ibv_qp_type type;
static bool is_efa, has_failed;
static uint8_t *memory;
/* Requests are numbered in order, and the sender's queue holds those from `retired` on. */
static uint64_t posted, retired;
static unsigned int receives;

static uint32_t below(uint32_t limit)
{
	return random() % limit;
}

static bool is_datagram(void)
{
	return type == IBV_QPT_UD || type == IBV_QPT_DRIVER;
}

static void settle(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;

	MUST(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){}));
	has_failed |= attr.qp_state != IBV_QPS_RTS;
}

static struct ibv_qp *create(struct ibv_pd *pd, struct ibv_qp_cap asked)
{
	uint64_t operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .cap = asked, .qp_type = type, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	struct efadv_qp_init_attr srd = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	struct ibv_qp *qp;

	if (!is_datagram())
		operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (type == IBV_QPT_RC)
		operations |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
			      IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	init.send_ops_flags = operations;
	qp = type == IBV_QPT_DRIVER ? efadv_create_qp_ex(context, &init, &srd, sizeof(srd)) :
				      ibv_create_qp_ex(context, &init);
	MUST(qp);
	cap = init.cap;
	printf("cap %u %u %u %u %u\n", cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge,
	       cap.max_recv_sge, cap.max_inline_data);
	return qp;
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num,
		.ah_attr = { .dlid = 1, .port_num = 1 }, .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
		.min_rnr_timer = 1,
	};
	const int reliable = type == IBV_QPT_RC ? ~0 : 0, connected = is_datagram() ? 0 : ~0;
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY),
		[IBV_QPS_RTR] = (connected & (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)) |
				(reliable & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)),
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | (reliable & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
							     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)),
	};

	for (attr.qp_state = IBV_QPS_RESET; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

static void reconnect(void)
{
	connect_to(sender, receiver);
	connect_to(receiver, sender);
	has_failed = false;
	retired = posted;
	receives = 0;
}

/* Sends come from the first quarter of the memory, and everything lands in the second half. */
static struct ibv_sge piece(bool lands, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)memory + lands * SIZE / 2 + 8 * below(SIZE / 32), length, mr->lkey };
}

static void post_receives(void)
{
	struct ibv_recv_wr wr[CHAIN] = {}, *bad = NULL;
	struct ibv_sge list[CHAIN][SGES];
	int count = 1 + below(CHAIN), error;

	for (int i = 0; i < count; i++) {
		wr[i] = (struct ibv_recv_wr){ 1ull << 32 | below(1000), i + 1 < count ? &wr[i + 1] : NULL,
					      list[i], 1 + below(SGES) };
		for (int j = 0; j < wr[i].num_sge; j++)
			list[i][j] = piece(true, GRH + SGES * PIECE);
	}
	error = ibv_post_recv(receiver, wr, &bad);
	receives += error ? bad - wr : count;
	printf("receives %d: %d at %td\n", count, error, error ? bad - wr : 0);
	settle(receiver);
}

static void make_request(struct ibv_send_wr *wr, struct ibv_sge *list)
{
	enum ibv_wr_opcode opcode = is_datagram() ? IBV_WR_SEND + below(2) :
		below(type == IBV_QPT_RC ? IBV_WR_ATOMIC_FETCH_AND_ADD + 1 : IBV_WR_RDMA_READ);
	bool fetches = opcode >= IBV_WR_RDMA_READ, is_atomic = opcode > IBV_WR_RDMA_READ;
	bool is_inline = !fetches && below(2);
	/* libefa counts a failed request's queue entry as used for good. */
	uint32_t wrong = !is_efa && !below(60);
	struct ibv_sge remote = piece(true, 0);

	*wr = (struct ibv_send_wr){
		.sg_list = list, .num_sge = is_atomic ? 1 : 1 + below(SGES), .opcode = opcode, .imm_data = random(),
		.send_flags = (is_inline ? IBV_SEND_INLINE : 0) | (is_efa ? IBV_SEND_SIGNALED : below(8)),
	};
	for (int i = 0; i < wr->num_sge; i++)
		list[i] = piece(fetches, is_atomic ? 8 : 1 + below(is_inline ? cap.max_inline_data / SGES :
								   below(2) ? 16 : PIECE));
	if (is_datagram()) {
		wr->wr.ud.ah = ah;
		wr->wr.ud.remote_qpn = receiver->qp_num;
		wr->wr.ud.remote_qkey = QKEY;
		list->lkey += wrong;
	} else if (is_atomic) {
		wr->wr.atomic.remote_addr = remote.addr;
		wr->wr.atomic.compare_add = random();
		wr->wr.atomic.swap = random();
		wr->wr.atomic.rkey = mr->rkey + wrong;
	} else {
		wr->wr.rdma.remote_addr = remote.addr;
		wr->wr.rdma.rkey = mr->rkey + wrong;
	}
}

static void build(const struct ibv_send_wr *wr)
{
	struct ibv_data_buf buffers[SGES];
	uint64_t address = wr->wr.rdma.remote_addr;

	builder->wr_id = wr->wr_id;
	builder->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
	switch (wr->opcode) {
	case IBV_WR_SEND: ibv_wr_send(builder); break;
	case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(builder, wr->imm_data); break;
	case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(builder, wr->wr.rdma.rkey, address); break;
	case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(builder, wr->wr.rdma.rkey, address, wr->imm_data); break;
	case IBV_WR_RDMA_READ: ibv_wr_rdma_read(builder, wr->wr.rdma.rkey, address); break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(builder, wr->wr.atomic.rkey, address, wr->wr.atomic.compare_add, wr->wr.atomic.swap);
		break;
	default: ibv_wr_atomic_fetch_add(builder, wr->wr.atomic.rkey, address, wr->wr.atomic.compare_add);
	}
	if (is_datagram())
		ibv_wr_set_ud_addr(builder, ah, receiver->qp_num, QKEY);
	for (int i = 0; i < wr->num_sge; i++)
		buffers[i] = (struct ibv_data_buf){ (void *)wr->sg_list[i].addr, wr->sg_list[i].length };
	if (wr->send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data_list(builder, wr->num_sge, buffers);
	else if (wr->num_sge == 1)
		ibv_wr_set_sge(builder, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
	else
		ibv_wr_set_sge_list(builder, wr->num_sge, wr->sg_list);
}

static void post_sends(void)
{
	struct ibv_send_wr wr[CHAIN], *bad = NULL;
	struct ibv_sge list[CHAIN][SGES];
	int count = 1 + below(CHAIN), error;
	/* On a full queue, libmlx5's ibv_wr_* spoils an entry that waits. */
	bool builds = below(2) && posted + count - retired <= cap.max_send_wr;

	/* What becomes of an SRD message that finds no receive depends on the time. */
	if (is_efa && receives < (unsigned int)count)
		return;
	for (int i = 0; i < count; i++) {
		make_request(&wr[i], list[i]);
		wr[i].wr_id = posted + i;
		wr[i].next = i + 1 < count ? &wr[i + 1] : NULL;
		/* Only a completion frees entries. */
		wr[i].send_flags |= wr[i].wr_id % 4 ? 0 : IBV_SEND_SIGNALED;
	}
	if (builds) {
		ibv_wr_start(builder);
		for (int i = 0; i < count; i++)
			build(&wr[i]);
		error = ibv_wr_complete(builder);
	} else {
		error = ibv_post_send(sender, wr, &bad);
	}
	printf("sends %d: %d at %td\n", count, error, bad ? bad - wr : 0);
	count = error ? (bad ? bad - wr : 0) : count;
	posted += count;
	receives -= is_efa ? count : 0;
	settle(sender);
}

static int poll_some(void)
{
	struct ibv_wc all[8];
	int count = ibv_poll_cq(cq, 1 + below(8), all);

	MUST(count >= 0);
	for (const struct ibv_wc *wc = all; wc < all + count; wc++) {
		printf("completion %#lx of %u: %d", wc->wr_id, wc->qp_num, wc->status);
		if (!wc->status)
			printf(" opcode %d flags %#x immediate %#x length %u", wc->opcode,
			       /* libmlx5 takes this flag from a message that lies in its place. */
			       wc->wc_flags & ~(is_datagram() ? 0 : IBV_WC_GRH),
			       wc->opcode & IBV_WC_RECV && wc->wc_flags & IBV_WC_WITH_IMM ? wc->imm_data : 0,
			       wc->opcode >= IBV_WC_RDMA_READ ? wc->byte_len : 0);
		if (!wc->status && wc->opcode & IBV_WC_RECV && is_datagram())
			printf(" from %u at %u", wc->src_qp, wc->slid);
		putchar('\n');
		if (wc->qp_num == sender->qp_num)
			retired = is_efa ? retired + 1 : wc->wr_id + 1;
	}
	settle(sender);
	return count;
}

int main(int argc, char **argv)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_ah_attr path = { .dlid = 1, .port_num = 1 };
	struct ibv_qp_cap asked = { 16, 16, SGES, SGES, 32 };
	struct ibv_pd *pd;
	uint32_t sum = 0;

	/* The numbers of descriptors are in commands. */
	while (dup(0) < 30)
		continue;
	MUST(argc == 3 && devices && *devices && (context = ibv_open_device(*devices)));
	type = !strcmp(argv[1], "rc") ? IBV_QPT_RC : !strcmp(argv[1], "uc") ? IBV_QPT_UC :
	       !strcmp(argv[1], "ud") ? IBV_QPT_UD : IBV_QPT_DRIVER;
	srandom(atoi(argv[2]));
	is_efa = strstr((*devices)->name, "efa");
	asked.max_inline_data = is_efa ? 32 : 32 << below(4);
	/* Its address is in every entry. */
	memory = mmap((void *)(1ull << 32), SIZE, PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	MUST(memory != MAP_FAILED);
	for (int i = 0; i < SIZE; i++)
		memory[i] = random();
	MUST((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 200, NULL, NULL, 0)));
	MUST((mr = ibv_reg_mr(pd, memory, SIZE, IBV_ACCESS_LOCAL_WRITE | (is_efa ? 0 : 14))));
	path.is_global = is_efa;
	MUST(!ibv_query_gid(context, 1, 0, &path.grh.dgid) && (ah = ibv_create_ah(pd, &path)));
	receiver = create(pd, asked);
	MUST((builder = ibv_qp_to_qp_ex(sender = create(pd, asked))));
	reconnect();

	for (int step = 0; step < STEPS; step++) {
		/* In every other hundred, polls are so rare that the queues fill. */
		uint32_t choice = below(step / 100 % 2 ? 21 : 40);

		if (has_failed && !below(4)) {
			/* Sometimes RESET finds completions to remove. */
			while (below(8) && poll_some())
				continue;
			reconnect();
		} else if (choice < 10) {
			post_receives();
		} else if (choice < 20) {
			post_sends();
		} else {
			poll_some();
		}
	}
	while (poll_some())
		continue;
	for (int i = 0; i < SIZE; i++)
		sum = sum * 31 + memory[i];
	printf("%lu requests, memory %#x\n", posted, sum);
	MUST(!ibv_destroy_qp(sender) && !ibv_destroy_qp(receiver) && !ibv_destroy_ah(ah));
	MUST(!ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd));
	return ibv_close_device(context);
}
