/* Taking a window back on shm0, while peers keep the same PD busy. */
#include "fixture/shm.h"
#include "fixture/task.h"
#include "fixture/work.h"

struct writer {
	struct end end;
	struct ibv_send_wr wr;
	_Atomic bool stop;
};

static void write_without_pause(void *argument)
{
	struct writer *writer = argument;

	while (!writer->stop) {
		post(&writer->end, &writer->wr);
		CHECK_EQ(await_completion(writer->end.send_cq).status, IBV_WC_SUCCESS);
	}
}

/* It waits for the requests that had begun, and not for a moment in which there is none. */
CASE(rebinding_succeeds_among_long_writes)
{
	enum { WRITERS = 3, LENGTH = 32 << 20 };
	struct writer *writers = scratch(WRITERS * sizeof(*writers));
	struct task *tasks[WRITERS];
	struct ibv_mr *large;
	struct ibv_mw *mw;
	struct end *a;

	need_shm0();
	a = connected_pair((struct shape){});
	large = OWN(ibv_reg_mr(a->pd, new_pages(2 * LENGTH), 2 * LENGTH, full_access()));
	mw = OWN(ibv_alloc_mw(a->pd, IBV_MW_TYPE_1));
	for (int i = 0; i < WRITERS; i++) {
		struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, new_cq(1, NULL));
		struct end *looped = &writers[i].end;

		*looped = *a;
		looped->send_cq = init.send_cq;
		looped->qp = OWN(ibv_create_qp(a->pd, &init));
		looped->attr.dest_qp_num = looped->qp->qp_num;
		looped->attr.rq_psn = looped->attr.sq_psn;
		bring_up_to(looped, IBV_QPS_RTS);
		writers[i].wr = *request(a, IBV_WR_RDMA_WRITE, 0, 0, 1);
		*writers[i].wr.sg_list = (struct ibv_sge){ (uintptr_t)large->addr, LENGTH, large->lkey };
		aim(&writers[i].wr, (uintptr_t)large->addr + LENGTH, large->rkey);
		tasks[i] = start_task(write_without_pause, &writers[i]);
	}
	for (int i = 0; i < 10; i++) {
		OK(ibv_bind_mw(a->qp, mw, &(struct ibv_mw_bind){ i, IBV_SEND_SIGNALED,
			{ a->mr, (uintptr_t)a->buffer, 100, IBV_ACCESS_REMOTE_READ } }));
		CHECK_EQ(await_completion(a->send_cq).status, IBV_WC_SUCCESS);
	}
	for (int i = 0; i < WRITERS; i++) {
		writers[i].stop = true;
		finish_task(tasks[i]);
	}
}
