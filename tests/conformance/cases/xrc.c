/* XRC: one connection leads to every SRQ of the target's domain, each with its own PD and CQ. */
#include "fixture/work.h"

#include <fcntl.h>

/* Gives the end an SRQ, and returns its number in both processes. */
static uint32_t add_srq(struct end *end, struct ibv_xrcd *xrcd)
{
	uint32_t number = 0;

	if (end->here) {
		end->srq = new_xrc_srq(end->pd, xrcd, end->recv_cq, 8);
		OK(ibv_get_srq_num(end->srq, &number));
	}
	share(end->here, &number, sizeof(number));
	return number;
}

/* Replaces the end's QP. */
static void add_qp(struct end *end, struct ibv_qp_init_attr_ex init)
{
	if (end->here)
		end->card.qp_num = (end->qp = OWN(ibv_create_qp_ex(context(), &init)))->qp_num;
	share(end->here, &end->card, sizeof(end->card));
	end->peer->attr.dest_qp_num = end->card.qp_num;
}

/* Connects `a`, which sends, to a QP of its peer's in this domain. */
static void connect_to(struct end *a, struct ibv_xrcd *xrcd)
{
	struct end *b = a->peer;

	add_qp(a, (struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_SEND, .send_cq = a->send_cq, .pd = a->pd,
		.cap = { .max_send_wr = 8, .max_send_sge = MAX_SGE }, .comp_mask = IBV_QP_INIT_ATTR_PD });
	add_qp(b, (struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_RECV, .xrcd = xrcd, .comp_mask = IBV_QP_INIT_ATTR_XRCD });
	bring_up_to(b, IBV_QPS_RTR);
	bring_up_to(a, IBV_QPS_RTS);
	meet();
}

static struct ibv_send_wr *through(uint32_t srq, struct ibv_send_wr *wr)
{
	wr->qp_type.xrc.remote_srqn = srq;
	return wr;
}

CASE(every_operation, "send sendimm write writeimm read add swap", "1p 2p")
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	struct ibv_xrcd *xrcd = new_xrc_domain(-1);
	enum ibv_wr_opcode opcode = variant_opcode();
	uint32_t srq = add_srq(b, xrcd);

	connect_to(a, xrcd);
	for (uint32_t length = 8; length <= (is_atomic(opcode) ? 8 : 32768); length *= 8) {
		struct ibv_send_wr *wr = through(srq, request(a, opcode, 64, 128, length));

		refill(a, 64, length);
		transfer(a, wr, receive_for(wr, b, 200));
	}
}

/* The second SRQ is in the sender's process, which shares the domain through a file. */
CASE(each_srq_has_its_own_receives_and_keys, "1p 2p")
{
	int file = fileno(tmpfile());
	struct end *a = new_pair((struct shape){}), *b = a->peer, third = *a, to_third;
	struct ibv_xrcd *xrcd = new_xrc_domain(file);
	uint32_t first = add_srq(b, xrcd), second = add_srq(&third, xrcd);
	struct ibv_send_wr *wr;

	connect_to(a, xrcd);
	third.card.qp_num = b->card.qp_num;
	to_third = *a;
	to_third.peer = &third;
	third.peer = &to_third;
	for (int i = 0; i < 20; i++) {
		struct end *from = i % 2 ? &to_third : a;

		wr = through(i % 2 ? second : first, request(from, IBV_WR_SEND, 100 * i, 0, 100));
		transfer(from, wr, receive_for(wr, from->peer, 30000 + 100 * i));
	}
	wr = through(second, request(a, IBV_WR_RDMA_WRITE, 0, 0, 100));
	expect_failure(a, wr, IBV_WC_REM_ACCESS_ERR);
	verify(a);
	verify(b);
}

CASE(srq_outside_the_domain, "other destroyed", "1p 2p")
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	struct ibv_xrcd *xrcd = new_xrc_domain(-1);
	uint32_t srq = add_srq(b, variant("other") ? new_xrc_domain(-1) : xrcd);

	post_receive(b, receive(b, 0, 100));
	if (variant("destroyed") && b->here)
		release(b->srq);
	connect_to(a, xrcd);
	expect_failure(a, through(srq, request(a, IBV_WR_SEND, 0, 0, 100)), IBV_WC_REM_INV_REQ_ERR);
	verify(b);
}

CASE(destroyed_srq_takes_its_completions_along)
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;
	struct ibv_xrcd *xrcd = new_xrc_domain(-1);
	struct ibv_send_wr *wr = through(add_srq(b, xrcd), request(a, IBV_WR_SEND, 0, 0, 100));
	struct ibv_recv_wr *first = receive_for(wr, b, 0);

	connect_to(a, xrcd);
	post_receive(b, first);
	post_receive(b, receive_for(wr, b, 200));
	for (int i = 0; i < 2; i++) {
		post(a, wr);
		expect_done(a, wr, IBV_WC_SUCCESS);
	}
	expect_arrival(b, first, wr);
	release(b->srq);
	expect_quiet(b);
}

CASE(domain_of_a_file_lasts_while_it_is_open)
{
	int file = fileno(tmpfile());
	struct ibv_xrcd *first = new_xrc_domain(file), *second = OWN(open_xrc_domain(file, 0));

	FAILS_WITH(open_xrc_domain(file, O_CREAT | O_EXCL), NULL, EINVAL);
	release(first);
	release(OWN(open_xrc_domain(file, 0)));
	release(second);
	FAILS_WITH(open_xrc_domain(file, 0), NULL, EAGAIN);
}
