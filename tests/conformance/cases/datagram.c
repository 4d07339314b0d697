/* What is particular to UD: Q_Keys, replies and multicast. */
#include "fixture/network.h"
#include "fixture/reply.h"
#include "fixture/vendor.h"

#define MULTICAST_LID 0xc001

static union ibv_gid group(void)
{
	return gid_from(is_roce() ? "239.1.2.3" : "ff12:401b:ffff::1234");
}

static void expect_dropped(struct end *a, struct ibv_send_wr *wr)
{
	post(a, wr);
	expect_done(a, wr, IBV_WC_SUCCESS);
	expect_quiet(a->peer);
}

CASE(wrong_qkey_is_dropped, "ud ud-ex")
{
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 100);
	struct ibv_recv_wr *recv = receive_for(wr, a->peer, 0);

	post_receive(a->peer, recv);
	wr->wr.ud.remote_qkey = QKEY + 1;
	expect_dropped(a, wr);
	transfer_posted(a, request(a, IBV_WR_SEND, 500, 0, 100), recv);
}

CASE(no_receive_is_dropped, "ud uc")
{
	struct end *a = connected_pair((struct shape){});

	expect_dropped(a, request(a, IBV_WR_SEND, 0, 0, 100));
	move(a, IBV_WR_SEND, 500, 500, 100);
}

/* Some devices complete the first receive with an error, and some keep it for the next datagram. */
CASE(too_long_costs_only_itself, "ud ud-srq ud-2p")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *too_long = request(a, IBV_WR_SEND, 0, 0, 512);
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 1000, 0, 16);
	struct ibv_recv_wr *recv = receive(b, 0, 128);
	struct ibv_wc wc;

	post_receive(b, recv);
	post_receive(b, recv);
	too_long->next = wr;
	post(a, too_long);
	expect_done(a, too_long, IBV_WC_SUCCESS);
	expect_done(a, wr, IBV_WC_SUCCESS);
	if (b->here) {
		wc = await_completion(b->recv_cq);
		if (wc.status)
			wc = await_completion(b->recv_cq);
		CHECK(!wc.status && wc.byte_len == GRH_SIZE + 16);
		CHECK(!memcmp(b->buffer + GRH_SIZE, a->shadow + 1000, 16));
		memcpy(b->shadow, b->buffer, 128);
	}
	expect_state(b, IBV_QPS_RTS);
}

CASE(reply, "ud ud-ex")
{
	NEED(!is_efa(), "EFA has no header to reply to");
	send_and_reply(connected_pair((struct shape){}));
}

CASE(attach_and_detach, "ud")
{
	union ibv_gid gid = group();
	struct end *end;

	NEED(dut()->attr.max_mcast_grp, "no multicast");
	end = new_end((struct shape){});
	move_to(end, IBV_QPS_INIT);
	CHECK_EQ(ibv_detach_mcast(end->qp, &gid, MULTICAST_LID), EINVAL);
	OK(ibv_attach_mcast(end->qp, &gid, MULTICAST_LID));
	OK(ibv_attach_mcast(end->qp, &gid, MULTICAST_LID));
	CHECK_EQ(ibv_destroy_qp(end->qp), EBUSY);
	OK(ibv_detach_mcast(end->qp, &gid, MULTICAST_LID));
}

CASE(only_ud_attaches, "rc")
{
	union ibv_gid gid = group();
	int error = ibv_attach_mcast(new_end((struct shape){})->qp, &gid, MULTICAST_LID);

	CHECK(error == EINVAL || (error == EOPNOTSUPP && !dut()->attr.max_mcast_grp));
}

CASE(multicast_arrives, "ud")
{
	struct end *a = connected_pair((struct shape){ .channel = true }), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 100);
	struct ibv_recv_wr *recv = receive_for(wr, b, 0);
	struct ibv_ah_attr path = path_to_self();

	NEED(dut()->attr.max_mcast_grp, "no multicast");
	/* On a real fabric the group would have to be joined, and others would hear it. */
	if (is_kernel_device())
		need_lab();
	path.is_global = a->attr.ah_attr.is_global = 1;
	path.dlid = MULTICAST_LID;
	path.grh.dgid = group();
	wr->wr.ud.ah = OWN(ibv_create_ah(a->pd, &path));
	wr->wr.ud.remote_qpn = 0xffffff;
	OK(ibv_attach_mcast(b->qp, &path.grh.dgid, MULTICAST_LID));
	OK(ibv_req_notify_cq(b->recv_cq, false));
	post_receive(b, recv);
	post(a, wr);
	model(a, wr, recv);
	CHECK(readable_within(b->channel->fd, PROMPT_MS));
	expect_arrival(b, recv, wr);
	OK(ibv_detach_mcast(b->qp, &path.grh.dgid, MULTICAST_LID));
}
