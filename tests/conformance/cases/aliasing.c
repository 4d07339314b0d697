/* Memory that is registered through two contexts is still one memory, on one adapter. */
#include "fixture/task.h"
#include "fixture/work.h"

#include <stdatomic.h>

/* A context of its own, with a QP that is connected to itself. */
struct loop {
	struct ibv_qp *qp;
	struct ibv_mr *local, *target;
};

static struct {
	_Atomic uint64_t word;
	_Atomic bool adding, over;
} *board;

static struct loop *new_loop(void *target)
{
	struct ibv_context *own = OWN(ibv_open_device(context()->device));
	struct ibv_pd *pd = OWN(ibv_alloc_pd(own));
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, OWN(ibv_create_cq(own, 4, NULL, NULL, 0)));
	struct loop *loop = scratch(sizeof(*loop));
	struct ibv_qp_attr attr = {
		.port_num = options.port, .path_mtu = IBV_MTU_1024, .ah_attr = path_to_self(),
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1, .timeout = 17, .retry_cnt = 7,
	};

	loop->local = OWN(ibv_reg_mr(pd, scratch(8), 8, IBV_ACCESS_LOCAL_WRITE));
	loop->target = OWN(ibv_reg_mr(pd, target, 8, full_access()));
	loop->qp = OWN(ibv_create_qp(pd, &init));
	attr.dest_qp_num = loop->qp->qp_num;
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		OK(ibv_modify_qp(loop->qp, &attr, required_attributes(IBV_QPT_RC, attr.qp_state)));
	return loop;
}

static void perform(struct loop *loop, enum ibv_wr_opcode opcode)
{
	struct ibv_sge sge = { (uintptr_t)loop->local->addr, 8, loop->local->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = opcode, .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED,
	};

	aim(&wr, (uintptr_t)loop->target->addr, loop->target->rkey);
	if (is_atomic(opcode))
		wr.wr.atomic.compare_add = 1;
	OK(ibv_post_send(loop->qp, &wr, &bad));
	CHECK_EQ(await_completion(loop->qp->send_cq).status, IBV_WC_SUCCESS);
}

static void keep_adding(void *loop)
{
	while (!board->over) {
		perform(loop, IBV_WR_ATOMIC_FETCH_AND_ADD);
		board->adding = true;
	}
}

/* The adder changes only the low half. With "2p" the word is in a mapping that two processes share. */
CASE(atomic_undoes_no_write, "threads 2p")
{
	bool adds, writes;
	struct task *adder = NULL;

	board = variant("2p") ? shared_memory(sizeof(*board)) : scratch(sizeof(*board));
	writes = !variant("2p") || split_process();
	adds = !variant("2p") || !writes;
	need_ib_transport();
	NEED(dut()->attr.atomic_cap != IBV_ATOMIC_NONE, "no atomics");
	if (adds)
		adder = start_task(keep_adding, new_loop(&board->word));
	if (writes) {
		struct loop *loop = new_loop(&board->word);
		uint64_t count = 0;

		EVENTUALLY(board->adding);
		RACING {
			*(uint64_t *)loop->local->addr = ++count << 32;
			perform(loop, IBV_WR_RDMA_WRITE);
			for (int look = 0; look < 5000; look++)
				CHECK_EQ(board->word >> 32, count);
		}
		board->over = true;
	}
	if (adder)
		finish_task(adder);
}
