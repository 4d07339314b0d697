/* An object in use refuses to be destroyed, and goes on working. */
#include "fixture/vendor.h"
#include "fixture/work.h"

CASE(in_use, "rc rc-srq rc-noioctl")
{
	struct end *a = connected_pair((struct shape){ .channel = true }), *b = a->peer;

	CHECK_EQ(ibv_dealloc_pd(b->pd), EBUSY);
	CHECK_EQ(ibv_destroy_cq(a->send_cq), EBUSY);
	CHECK_EQ(ibv_destroy_cq(b->recv_cq), EBUSY);
	CHECK_EQ(ibv_destroy_comp_channel(b->channel), EBUSY);
	if (b->srq)
		CHECK_EQ(ibv_destroy_srq(b->srq), EBUSY);
	move(a, IBV_WR_SEND, 0, 0, 100);
}

CASE(pd_with_one_child, "mr qp srq ah mw")
{
	struct ibv_qp_init_attr init = small_qp(is_efa() ? IBV_QPT_UD : IBV_QPT_RC, new_cq(1, NULL));
	struct ibv_ah_attr path = path_to_self();
	struct ibv_pd *pd = new_pd();

	NEED(!variant("ah") || dut()->attr.max_ah, "no address handles");
	NEED(!variant("ah") || !is_mlx5() || is_roce(), "the kernel does not know of the handle");
	NEED(!variant("mw") || dut()->attr.max_mw, "no memory windows");
	if (variant("mr"))
		OWN(ibv_reg_mr(pd, scratch(1), 1, 0));
	else if (variant("qp"))
		OWN(ibv_create_qp(pd, &init));
	else if (variant("srq"))
		new_srq(pd, 1);
	else if (variant("ah"))
		OWN(ibv_create_ah(pd, &path));
	else
		OWN(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
}

/* Work in flight does not hold a QP, and nothing of it lands afterwards. */
CASE(qp_with_a_waiting_send, "rc rc-2p")
{
	struct end *a = connected_pair((struct shape){});

	need_ib_transport();
	post(a, request(a, IBV_WR_SEND, 0, 0, 100));
	expect_quiet(a);
	if (a->here)
		release(a->qp);
	expect_quiet(a->peer);
	post_receive(a->peer, receive(a->peer, 0, 100));
	expect_quiet(a->peer);
}
