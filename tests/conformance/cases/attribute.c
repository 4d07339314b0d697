/* The attributes of a connection take effect, so a program that gets them wrong fails everywhere. */
#include "fixture/vendor.h"
#include "fixture/work.h"

static struct end *pair(void)
{
	struct end *a = new_pair((struct shape){});

	need_ib_transport();
	return a;
}

/* The variant says which way the requester's path MTU differs. */
static struct end *mismatched_pair(void)
{
	struct end *a = pair();

	a->attr.path_mtu = variant("larger") ? IBV_MTU_1024 : IBV_MTU_512;
	a->peer->attr.path_mtu = variant("larger") ? IBV_MTU_512 : IBV_MTU_1024;
	connect_pair(a);
	return a;
}

/* One packet looks the same to both. */
CASE(mtus_may_differ_for_one_packet, "larger smaller", "rc-2p uc xrc")
{
	struct end *a = mismatched_pair();

	FOR_EACH_OPCODE(opcode, a)
		move(a, opcode, 0, 1000 * opcode, 512);
}

/* The first packet has not the length that the responder expects of one that is not the last. */
CASE(mtus_differ, "larger smaller", "send-rc write-rc-2p writeimm-rc send-rc-srq write-xrc")
{
	struct end *a = mismatched_pair();
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 3000);

	post_receive(a->peer, receive_for(wr, a->peer, 0));
	expect_failure(a, wr, IBV_WC_REM_INV_REQ_ERR);
	expect_state(a->peer, IBV_QPS_ERR);
}

CASE(mtus_differ_for_a_read, "larger smaller", "rc-2p")
{
	struct end *a = mismatched_pair();
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_READ, 0, 0, 3000);

	post(a, wr);
	expect_done(a, wr, IBV_WC_BAD_RESP_ERR);
	accept_contents(a);
}

CASE(mtus_differ_unreliably, "larger smaller", "send-uc write-uc")
{
	struct end *a = mismatched_pair();
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 3000);

	post_receive(a->peer, receive_for(wr, a->peer, 0));
	post(a, wr);
	expect_done(a, wr, IBV_WC_SUCCESS);
	expect_quiet(a->peer);
}

/* With a max_rd_atomic of 0 the request waits for a turn that never comes, and so do later ones. */
CASE(requester_has_no_read_resources, "read add", "rc rc-2p xrc")
{
	struct end *a = pair();
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 8);

	NEED(!is_mlx5(), "mlx5 takes 0 for 1");
	a->attr.max_rd_atomic = 0;
	connect_pair(a);
	move(a, IBV_WR_RDMA_WRITE, 100, 100, 100);
	wr->next = request(a, IBV_WR_RDMA_WRITE, 200, 200, 100);
	post(a, wr);
	expect_quiet(a);
	move_to(a, IBV_QPS_ERR);
	expect_done(a, wr, IBV_WC_WR_FLUSH_ERR);
	expect_done(a, wr->next, IBV_WC_WR_FLUSH_ERR);
}

/* Depths of 0 do no harm on the side that needs none, and a depth of 1 only takes turns. */
CASE(one_read_resource_is_enough, "read add", "rc rc-2p")
{
	struct end *a = pair(), *b = a->peer;
	struct ibv_send_wr *first = NULL;

	a->attr.max_rd_atomic = b->attr.max_dest_rd_atomic = 1;
	a->attr.max_dest_rd_atomic = b->attr.max_rd_atomic = 0;
	connect_pair(a);
	for (int i = 20; i--;) {
		struct ibv_send_wr *wr = request(a, variant_opcode(), 8 * i, 8 * i, 8);

		wr->next = first;
		first = wr;
	}
	post(a, first);
	for (struct ibv_send_wr *wr = first; wr; wr = wr->next) {
		model(a, wr, NULL);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
}

/* The codes of min_rnr_timer for 164 ms and for 0.01 ms. */
enum { LONG_TIMER = 28, LONG_TIMER_MS = 163, SHORT_TIMER = 1 };

/* It is the responder's timer that counts, however soon the receive comes. */
CASE(rnr_timer_delays_the_retry, "send-rc writeimm-rc-2p send-rc-srq-2p send-xrc")
{
	struct end *a = pair(), *b = a->peer;
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 100);
	int64_t start;

	a->attr.min_rnr_timer = SHORT_TIMER;
	b->attr.min_rnr_timer = LONG_TIMER;
	connect_pair(a);
	start = now_ms();
	post(a, wr);
	meet();
	sleep_ms(QUIET_MS);
	receive_late(a, wr, 0);
	CHECK(!a->here || now_ms() - start >= LONG_TIMER_MS);
}

CASE(rnr_timer_delays_the_failure, "rc rc-2p")
{
	struct end *a = pair();
	int64_t start = now_ms();

	a->attr.rnr_retry = 1;
	a->peer->attr.min_rnr_timer = LONG_TIMER;
	connect_pair(a);
	expect_failure(a, request(a, IBV_WR_SEND, 0, 0, 100), IBV_WC_RNR_RETRY_EXC_ERR);
	CHECK(!a->here || now_ms() - start >= LONG_TIMER_MS);
}
