/* Memory windows grant part of a region, until they are rebound or invalidated. */
#include "fixture/work.h"

enum { START = 4000, LENGTH = 3000 };

static struct end *pair(void)
{
	const uint64_t ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
			     IBV_QP_EX_WITH_SEND_WITH_INV;

	NEED(dut()->attr.max_mw, "no memory windows");
	return connected_pair((struct shape){ .send_ops = ops });
}

/* Returns the window's new key. */
static uint32_t bind_window(struct end *end, struct ibv_mw *mw, struct ibv_mr *mr, size_t offset)
{
	struct ibv_send_wr *wr = request(end, IBV_WR_BIND_MW, 0, 0, 0);
	struct ibv_mw_bind bind = {
		wr->wr_id, wr->send_flags,
		{ mr, (uintptr_t)end->buffer + offset, LENGTH, IBV_ACCESS_REMOTE_WRITE },
	};
	uint32_t old = mw->rkey;

	if (mw->type == IBV_MW_TYPE_1) {
		OK(ibv_bind_mw(end->qp, mw, &bind));
		CHECK(mw->rkey != old);
	} else {
		wr->bind_mw.mw = mw;
		wr->bind_mw.rkey = ibv_inc_rkey(old);
		wr->bind_mw.bind_info = bind.bind_info;
		post(end, wr);
		mw->rkey = wr->bind_mw.rkey;
	}
	expect_done(end, wr, IBV_WC_SUCCESS);
	return mw->rkey;
}

static struct ibv_send_wr *through(struct end *a, enum ibv_wr_opcode opcode, uint32_t rkey,
				   size_t offset)
{
	struct ibv_send_wr *wr = request(a, opcode, offset, offset, LENGTH);

	wr->wr.rdma.rkey = rkey;
	return wr;
}

/* A bound window of the variant's type, over a region that grants no remote access itself. */
static struct ibv_mw *working_window(struct end *a, struct ibv_mr **mr)
{
	struct end *b = a->peer;
	enum ibv_mw_type type = variant("type1") ? IBV_MW_TYPE_1 : IBV_MW_TYPE_2;
	struct ibv_mw *mw;

	*mr = region(b, 0, b->size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	mw = OWN_OR_SKIP(ibv_alloc_mw(b->pd, type));
	CHECK(mw->context == context() && mw->pd == b->pd && mw->type == type);
	transfer(a, through(a, IBV_WR_RDMA_WRITE, bind_window(b, mw, *mr, START), START), NULL);
	refill(a, 0, a->size);
	return mw;
}

CASE(grants_no_more, "past read freed", "type1 type2 type2-ex")
{
	struct end *a = pair();
	struct ibv_mr *mr;
	struct ibv_mw *mw = working_window(a, &mr);
	struct ibv_send_wr *wr = through(a, variant("read") ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
					 mw->rkey, START + variant("past"));

	if (variant("freed"))
		release(mw);
	expect_failure(a, wr, IBV_WC_REM_ACCESS_ERR);
}

CASE(rebinding_revokes_the_old_key, "type1")
{
	struct end *a = pair();
	struct ibv_mr *mr;
	struct ibv_mw *mw = working_window(a, &mr);
	uint32_t old = mw->rkey;

	transfer(a, through(a, IBV_WR_RDMA_WRITE, bind_window(a->peer, mw, mr, 9000), 9000), NULL);
	refill(a, 0, a->size);
	expect_failure(a, through(a, IBV_WR_RDMA_WRITE, old, 9000), IBV_WC_REM_ACCESS_ERR);
}

CASE(invalidate, "local remote", "type2 type2-ex")
{
	struct end *a = pair(), *b = a->peer;
	struct ibv_mr *mr;
	uint32_t rkey = working_window(a, &mr)->rkey;
	struct ibv_send_wr *wr = variant("local") ? request(b, IBV_WR_LOCAL_INV, 0, 0, 0) :
						    request(a, IBV_WR_SEND_WITH_INV, 0, 0, 10);

	wr->invalidate_rkey = rkey;
	transfer(variant("local") ? b : a, wr, receive_for(wr, b, 0));
	expect_failure(a, through(a, IBV_WR_RDMA_WRITE, rkey, START), IBV_WC_REM_ACCESS_ERR);
}

CASE(region_must_allow_binding)
{
	struct end *b = pair()->peer;
	struct ibv_mr *mr = region(b, 0, b->size, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_mw_bind bind = {
		7, IBV_SEND_SIGNALED, { mr, (uintptr_t)b->buffer, LENGTH, IBV_ACCESS_REMOTE_WRITE },
	};

	OK(ibv_bind_mw(b->qp, OWN_OR_SKIP(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1)), &bind));
	expect_done(b, &(struct ibv_send_wr){ .wr_id = 7 }, IBV_WC_MW_BIND_ERR);
}
