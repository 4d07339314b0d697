/* What idle objects cost on shm0. */
#include "fixture/shm.h"
#include "fixture/work.h"

enum { QPS = 10000, REGIONS = 100000, DEPTH = 8, BATCH = 1000, MESSAGE = 200 };

static struct ibv_mr *regions[REGIONS];
static struct ibv_qp *qps[QPS];

/* Each of the end's new QPs is connected to the one in the same place in the other process. */
static void connect_all(struct end *end)
{
	struct end other = *end;
	uint32_t ours[BATCH], theirs[BATCH];

	for (struct ibv_qp **batch = qps; batch < qps + QPS; batch += BATCH) {
		for (int i = 0; i < BATCH; i++) {
			struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, end->recv_cq);

			init.cap.max_send_wr = init.cap.max_recv_wr = DEPTH;
			CHECK((batch[i] = ibv_create_qp(end->pd, &init)));
			ours[i] = batch[i]->qp_num;
		}
		share(true, ours, sizeof(ours));
		share(false, theirs, sizeof(theirs));
		for (int i = 0; i < BATCH; i++) {
			other.qp = batch[i];
			other.attr.dest_qp_num = theirs[i];
			bring_up_to(&other, IBV_QPS_RTS);
		}
	}
}

/* A message each way on each QP, each through another region. */
static void use_all(struct end *end)
{
	uint8_t *in = end->buffer + MESSAGE;
	struct ibv_sge sge = { .length = MESSAGE };
	struct ibv_recv_wr *bad_recv, recv = { .sg_list = &sge, .num_sge = 1 };
	struct ibv_send_wr *bad, send = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
	};

	sge.addr = (uintptr_t)in;
	for (int i = 0; i < QPS; i++) {
		sge.lkey = regions[i]->lkey;
		OK(ibv_post_recv(qps[i], &recv, &bad_recv));
	}
	sge.addr = (uintptr_t)end->buffer;
	for (int first = 0; first < QPS; first += 100) {
		meet();
		for (int i = first; i < first + 100; i++) {
			sge.lkey = regions[REGIONS - 1 - i]->lkey;
			OK(ibv_post_send(qps[i], &send, &bad));
		}
		for (int i = 0; i < 2 * 100; i++)
			CHECK_EQ(await_completion(end->recv_cq).status, IBV_WC_SUCCESS);
	}
	memcpy(end->shadow + MESSAGE, end->peer->shadow, MESSAGE);
	verify(end);
}

CASE(idle_qps_and_regions, "2p")
{
	struct footprint before, after;
	struct end *a, *end;
	size_t each;

	need_shm0();
	a = connected_pair((struct shape){});
	move(a, IBV_WR_SEND, 0, 1000, 100);
	move(a->peer, IBV_WR_SEND, 0, 1000, 100);
	end = a->here ? a : a->peer;
	for (int i = 0; i < REGIONS; i++)
		CHECK((regions[i] = ibv_reg_mr(end->pd, end->buffer, 2 * MESSAGE, full_access())));
	meet();
	before = footprint();
	meet();
	connect_all(end);
	use_all(end);
	after = footprint();
	CHECK_EQ(after.descriptors, before.descriptors);
	/* The shared bytes are those of both processes' QPs. */
	each = (after.private - before.private + (after.shared - before.shared) / 2) / QPS;
	if (!each || each > 32 << 10)
		FAIL("an idle QP holds %zu bytes", each);
	expect_idle();
	meet();
	for (int i = 0; i < QPS; i++)
		OK(ibv_destroy_qp(qps[i]));
	for (int i = 0; i < REGIONS; i++)
		OK(ibv_dereg_mr(regions[i]));
}
