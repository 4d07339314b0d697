/* Sends, writes and reads move exactly the bytes that they name. */
#include "fixture/work.h"

static uint32_t longest(const struct end *end)
{
	return end->type == IBV_QPT_UD ? 128u << end->attr.path_mtu : UINT32_MAX;
}

/* Odd offsets, and lengths on both sides of a word, a cache line, a packet and a page. */
CASE(lengths, ALL_LINKS " rc-excq ud-2p")
{
	static const uint32_t lengths[] = { 1, 3, 8, 63, 64, 65, 257, 1023, 1024, 1025, 4097, 20001 };
	struct end *a = connected_pair((struct shape){ .size = 24 << 10 });

	FOR_EACH_OPCODE(opcode, a)
		for (size_t i = 0; i < COUNT(lengths) && lengths[i] <= longest(a); i++) {
			doing("%s of %u bytes", opcode_name(opcode), lengths[i]);
			refill(fetches(opcode) ? a->peer : a, 0, lengths[i] + 64);
			move(a, opcode, i, 3 * i, lengths[i]);
		}
}

CASE(both_directions, CONNECTED_LINKS " ud")
{
	struct end *a = connected_pair((struct shape){});

	FOR_EACH_OPCODE(opcode, a) {
		doing("%s", opcode_name(opcode));
		move(a, opcode, 1000 * opcode, 10000 + 1000 * opcode, 200);
		move(a->peer, opcode, 20000 + 1000 * opcode, 30000 + 1000 * opcode, 200);
	}
}

CASE(first_and_last_byte, CONNECTED_LINKS)
{
	struct end *a = connected_pair((struct shape){});

	FOR_EACH_OPCODE(opcode, a) {
		doing("%s", opcode_name(opcode));
		refill(a, 0, a->size);
		move(a, opcode, 0, a->size - 1, 1);
		move(a, opcode, a->size - 1, 0, 1);
	}
}

CASE(zero_length, ALL_LINKS)
{
	struct end *a = connected_pair((struct shape){});

	FOR_EACH_OPCODE(opcode, a) {
		doing("%s", opcode_name(opcode));
		move(a, opcode, 0, 0, 0);
	}
}

/* The responder checks neither the key nor the address of a request for no bytes. */
CASE(zero_length_needs_no_key, "write writeimm read")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 0);

	need_ib_transport();
	aim(wr, 0, 0);
	transfer(a, wr, receive_for(wr, a->peer, 0));
}

CASE(large, "send write read", "rc rc-2p rc-2p-novm")
{
	enum { LENGTH = (2 << 20) + 4321 };
	struct end *a = connected_pair((struct shape){ .size = LENGTH + 100 });

	move(a, variant_opcode(), 7, 33, LENGTH);
}

/* The pieces are out of order, and no boundary of one list meets one of the other. */
CASE(lists, ALL_LINKS)
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	uint32_t scale = a->type == IBV_QPT_UD ? 1 : 30;

	FOR_EACH_OPCODE(opcode, a) {
		struct ibv_send_wr *wr = request(a, opcode, 40001, 50003, 70 * scale);
		struct ibv_recv_wr *recv = NULL;

		if (opcode == IBV_WR_RDMA_READ && dut()->attr.max_sge_rd < MAX_SGE)
			continue;
		doing("%s", opcode_name(opcode));
		refill(a, 0, a->size);
		gather(wr, a, 5, 1);
		gather(wr, a, 20000, 150 * scale);
		gather(wr, a, 9999, 13);
		if (consumes_receive(opcode)) {
			recv = receive(b, 30000, GRH_SIZE + 3);
			scatter(recv, b, 1, 100 * scale);
			scatter(recv, b, 25000, 2);
			scatter(recv, b, 10000, 200 * scale);
		}
		transfer(a, wr, recv);
	}
}

CASE(list_spans_regions, RELIABLE_LINKS)
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 100);
	struct ibv_recv_wr *recv = receive(b, 0, 50);

	gather(wr, a, 5001, 3000);
	wr->sg_list[1].lkey = region(a, 5001, 3000, 0)->lkey;
	scatter(recv, b, 9003, 3050);
	recv->sg_list[1].lkey = region(b, 9003, 3050, IBV_ACCESS_LOCAL_WRITE)->lkey;
	transfer(a, wr, recv);
}

/* The rest of the receive keeps its contents, as does all of one that a write consumes. */
CASE(roomy_receive, "send writeimm", "rc rc-2p uc")
{
	struct end *a = connected_pair((struct shape){});

	transfer(a, request(a, variant_opcode(), 0, 20000, 100), receive(a->peer, 0, 8192));
}

CASE(qp_connected_to_itself)
{
	struct end *a = new_pair((struct shape){});

	need_ib_transport();
	a->peer = a;
	a->attr.dest_qp_num = a->card.qp_num;
	a->attr.rq_psn = a->attr.sq_psn;
	bring_up_to(a, IBV_QPS_RTS);
	FOR_EACH_OPCODE(opcode, a)
		move(a, opcode, 3000 * opcode, 30000 + 3000 * opcode, 3000);
}
