/* Finding a UD service, and joining multicast groups. */
#include "fixture/cm.h"
#include "fixture/network.h"
#include "fixture/task.h"
#include "fixture/work.h"

/* The room in the two messages, and the reasons for a refusal. */
enum { QUESTION_ROOM = 180, ANSWER_ROOM = 136, SERVICE_UNSUPPORTED = 1, SERVICE_REJECTED = 2 };

static struct link datagram_link(void)
{
	reachable_address();
	need_ib_transport();
	NEED(dut()->attr.max_ah, "no address handles");
	return routed_link();
}

CASE(service, "ud", "ipv4 ipv6")
{
	struct link link = datagram_link();
	struct ibv_mr *source, *sink;
	struct rdma_cm_event *answer;
	struct ibv_ah *ah;

	CHECK_EQ(attributes_of(with_qp(link.caller)->qp).qp_state, IBV_QPS_RTS);
	CHECK_EQ(attributes_of(link.caller->qp).qkey, RDMA_UDP_QKEY);
	send_request(&link, terms(QUESTION_ROOM));
	check_private_data(link.request, QUESTION_ROOM, QUESTION_ROOM);
	CHECK_EQ(link.callee->qp_type, IBV_QPT_UD);
	answer = accept_request(&link, terms(ANSWER_ROOM));
	check_private_data(answer, ANSWER_ROOM, ANSWER_ROOM);
	CHECK_EQ(answer->param.ud.qp_num, link.callee->qp->qp_num);
	CHECK_EQ(answer->param.ud.qkey, RDMA_UDP_QKEY);
	expect_silence(link.callee->channel);

	ah = OWN(ibv_create_ah(link.caller->pd, &answer->param.ud.ah_attr));
	source = new_buffer(link.caller->pd, 100);
	sink = new_buffer(link.callee->pd, GRH_SIZE + 100);
	memcpy(source->addr, private_bytes(), 100);
	OK(rdma_post_recv(link.callee, NULL, sink->addr, sink->length, sink));
	OK(rdma_post_ud_send(link.caller, NULL, source->addr, 100, source, IBV_SEND_SIGNALED, ah,
			     answer->param.ud.qp_num));
	CHECK_EQ(await_completion(link.caller->send_cq).status, IBV_WC_SUCCESS);
	CHECK_EQ(await_completion(link.callee->recv_cq).byte_len, GRH_SIZE + 100);
	CHECK(!memcmp((char *)sink->addr + GRH_SIZE, private_bytes(), 100));
}

CASE(refusal, "ud", "rejected absent")
{
	struct link link = datagram_link();

	if (variant("absent")) {
		release(link.listener);
		OK(rdma_connect(link.caller, terms(0)));
	} else {
		send_request(&link, terms(0));
		OK(rdma_reject(link.callee, NULL, 0));
	}
	await_status(link.caller, RDMA_CM_EVENT_UNREACHABLE,
		     variant("absent") ? SERVICE_UNSUPPORTED : SERVICE_REJECTED);
}

static struct sockaddr *group;

static struct rdma_cm_id *member(void)
{
	if (is_kernel_device())
		need_lab();
	NEED(dut()->attr.max_mcast_grp, "no multicast");
	group = parse_address("239.1.2.3");
	return with_qp(bound_id(own_address()));
}

static int join(struct rdma_cm_id *id, uint32_t flags, void *tag)
{
	struct rdma_cm_join_mc_attr_ex attr = {
		RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags, group,
	};

	return rdma_join_multicast_ex(id, &attr, tag);
}

/* The library attaches the QP of a full member, and of no other. */
CASE(join_and_leave, "ud", "plain full sendonly")
{
	struct rdma_cm_id *id = member();
	struct rdma_ud_param joined;

	OK(variant("plain") ? rdma_join_multicast(id, group, &joined) :
			      join(id, variant("full") ? RDMA_MC_JOIN_FLAG_FULLMEMBER :
							 RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, &joined));
	joined = await(id, RDMA_CM_EVENT_MULTICAST_JOIN)->param.ud;
	CHECK(joined.private_data == &joined && joined.ah_attr.is_global);
	CHECK_EQ(joined.qp_num, 0xffffff);
	CHECK_EQ(joined.qkey, RDMA_UDP_QKEY);
	CHECK_EQ(joined.ah_attr.grh.dgid.raw[15], 3);
	OWN(ibv_create_ah(id->pd, &joined.ah_attr));
	if (variant("sendonly")) {
		CHECK(ibv_detach_mcast(id->qp, &joined.ah_attr.grh.dgid, joined.ah_attr.dlid));
	} else {
		OK(ibv_detach_mcast(id->qp, &joined.ah_attr.grh.dgid, joined.ah_attr.dlid));
		OK(ibv_attach_mcast(id->qp, &joined.ah_attr.grh.dgid, joined.ah_attr.dlid));
	}
	OK(rdma_leave_multicast(id, group));
	CHECK(ibv_detach_mcast(id->qp, &joined.ah_attr.grh.dgid, joined.ah_attr.dlid));
	FAILS_WITH(rdma_leave_multicast(id, group), -1, EADDRNOTAVAIL);
}

static void leave(void *id)
{
	OK(rdma_leave_multicast(id, group));
}

CASE(leave_waits_for_the_acknowledgement, "ud")
{
	struct rdma_cm_id *id = member();
	struct rdma_cm_event *event;
	struct task *leaver;

	OK(rdma_join_multicast(id, group, NULL));
	event = next_event(id->channel);
	CHECK_EQ(event->event, RDMA_CM_EVENT_MULTICAST_JOIN);
	leaver = start_blocked(leave, id);
	OK(rdma_ack_cm_event(event));
	finish_task(leaver);
}

CASE(leave_takes_the_unread_event_along, "ud")
{
	struct rdma_cm_id *id = member();

	OK(rdma_join_multicast(id, group, NULL));
	CHECK(readable_within(id->channel->fd, WAIT_MS));
	leave(id);
	expect_silence(id->channel);
}

CASE(leave_after_a_migration, "ud")
{
	struct rdma_event_channel *channels[] = { new_channel(), new_channel() };
	struct rdma_cm_id *id = member();
	struct rdma_event_channel *first = id->channel;

	OK(rdma_join_multicast(id, group, NULL));
	CHECK(readable_within(first->fd, WAIT_MS));
	OK(rdma_migrate_id(id, channels[0]));
	expect_silence(first);
	await(id, RDMA_CM_EVENT_MULTICAST_JOIN);
	OK(rdma_migrate_id(id, channels[1]));
	leave(id);
}

CASE(bad_joins)
{
	struct rdma_cm_join_mc_attr_ex attr = { .comp_mask = RDMA_CM_JOIN_MC_ATTR_RESERVED };
	struct rdma_cm_id *id;

	own_address();
	OK(rdma_create_id(new_channel(), &id, NULL, RDMA_PS_UDP));
	own_id(id);
	attr.addr = group = parse_address("239.1.2.3");
	FAILS_WITH(rdma_join_multicast_ex(id, &attr, NULL), -1, ENOTSUP);
	attr.comp_mask = RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
	FAILS_WITH(rdma_join_multicast_ex(id, &attr, NULL), -1, EINVAL);
	FAILS_WITH(join(id, RDMA_MC_JOIN_FLAG_RESERVED, NULL), -1, EINVAL);
	FAILS_WITH(rdma_join_multicast(id, NULL, NULL), -1, EINVAL);
	FAILS_WITH(rdma_leave_multicast(id, group), -1, EADDRNOTAVAIL);
}
