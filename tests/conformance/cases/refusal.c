/*
 * How each refused request ends at both sides, by the error classes of the InfiniBand
 * specification's transport layer. The responder has one receive posted, unless that is the fault.
 */
#include "fixture/vendor.h"
#include "fixture/work.h"

enum { LENGTH = 200, NO_EVENT = -1, ANY_QP_ERROR = -2 };

/* A receive that is `KEPT` takes the next message. An SRQ's are never flushed. */
#define KEPT IBV_WC_SUCCESS
#define FLUSHED IBV_WC_WR_FLUSH_ERR

struct outcome {
	enum ibv_wc_status request, receive;
	enum ibv_qp_state responder;
	/* The async event at the responder, where no receive reports the error. */
	int event;
};

static const struct fault {
	const char *word;
	struct outcome reliable, unreliable;
} faults[] = {
	{ "key",	{ IBV_WC_REM_ACCESS_ERR, FLUSHED, IBV_QPS_ERR, IBV_EVENT_QP_ACCESS_ERR },
			{ IBV_WC_SUCCESS, KEPT, IBV_QPS_RTS, NO_EVENT } },
	{ "bounds",	{ IBV_WC_REM_ACCESS_ERR, FLUSHED, IBV_QPS_ERR, IBV_EVENT_QP_ACCESS_ERR },
			{ IBV_WC_SUCCESS, KEPT, IBV_QPS_RTS, NO_EVENT } },
	{ "rights",	{ IBV_WC_REM_ACCESS_ERR, FLUSHED, IBV_QPS_ERR, IBV_EVENT_QP_ACCESS_ERR },
			{ IBV_WC_SUCCESS, KEPT, IBV_QPS_RTS, NO_EVENT } },
	{ "disabled",	{ IBV_WC_REM_INV_REQ_ERR, FLUSHED, IBV_QPS_ERR, ANY_QP_ERROR },
			{ IBV_WC_SUCCESS, KEPT, IBV_QPS_RTS, NO_EVENT } },
	{ "resources",	{ IBV_WC_REM_INV_REQ_ERR, FLUSHED, IBV_QPS_ERR, ANY_QP_ERROR }, {} },
	{ "mtu",	{ IBV_WC_REM_INV_REQ_ERR, FLUSHED, IBV_QPS_ERR, IBV_EVENT_QP_REQ_ERR }, {} },
	{ "short",	{ IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR, IBV_QPS_ERR, NO_EVENT },
			{ IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR, IBV_QPS_RTS, NO_EVENT } },
	{ "lkey",	{ IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR, IBV_QPS_ERR, NO_EVENT },
			{ IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_QPS_ERR, NO_EVENT } },
	{ "unready",	{ IBV_WC_RNR_RETRY_EXC_ERR, KEPT, IBV_QPS_RTS, NO_EVENT },
			{ IBV_WC_SUCCESS, KEPT, IBV_QPS_RTS, NO_EVENT } },
};

static struct outcome variant_outcome(const struct end *a)
{
	const struct fault *fault = faults;
	struct outcome outcome;

	while (!variant(fault->word))
		CHECK(++fault < faults + COUNT(faults));
	outcome = a->type == IBV_QPT_RC ? fault->reliable : fault->unreliable;
	/* The request has taken its receive by the time that its key is checked. */
	if (variant("writeimm") && outcome.request == IBV_WC_REM_ACCESS_ERR) {
		outcome.receive = IBV_WC_LOC_ACCESS_ERR;
		outcome.event = NO_EVENT;
	}
	return outcome;
}

static struct end *faulty_pair(void)
{
	struct end *a = new_pair((struct shape){}), *b = a->peer;

	need_ib_transport();
	NEED(!variant("lkey") || !is_efa(), "EFA has no errors that end a QP");
	if (variant("disabled"))
		b->attr.qp_access_flags = 0;
	if (variant("resources"))
		b->attr.max_dest_rd_atomic = 0;
	if (variant("mtu"))
		b->attr.path_mtu = IBV_MTU_256;
	if (variant("unready"))
		a->attr.rnr_retry = 0;
	connect_pair(a);
	return a;
}

static struct ibv_send_wr *faulty_request(struct end *a)
{
	enum ibv_wr_opcode opcode = variant_opcode();
	uint32_t length = at_most(a, opcode, variant("mtu") ? 3000 : LENGTH);
	struct ibv_send_wr *wr = request(a, opcode, 0, 0, length);
	struct end *b = a->peer;

	if (variant("key"))
		aim(wr, (uintptr_t)b->buffer, ibv_inc_rkey(b->card.rkey));
	if (variant("bounds"))
		aim(wr, (uintptr_t)b->buffer, region(b, 0, length - 1, full_access())->rkey);
	if (variant("rights"))
		aim(wr, (uintptr_t)b->buffer, region(b, 0, length, IBV_ACCESS_LOCAL_WRITE)->rkey);
	return wr;
}

static struct ibv_recv_wr *faulty_receive(struct end *b)
{
	uint32_t header = b->type == IBV_QPT_UD ? GRH_SIZE : 0;
	struct ibv_recv_wr *recv = receive(b, 8192, header + LENGTH - variant("short"));

	if (variant("lkey"))
		recv->sg_list->lkey = ibv_inc_rkey(b->card.lkey);
	return recv;
}

static void expect_qp_event(struct end *b, int wanted)
{
	struct ibv_async_event event;

	while (b->here && readable_within(context()->async_fd, PROMPT_MS)) {
		OK(ibv_get_async_event(context(), &event));
		ibv_ack_async_event(&event);
		if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED || event.element.qp != b->qp)
			continue;
		if (wanted != ANY_QP_ERROR)
			CHECK_EQ(event.event_type, wanted);
		CHECK(event.event_type == IBV_EVENT_QP_REQ_ERR || event.event_type == IBV_EVENT_QP_ACCESS_ERR);
		return;
	}
	if (b->here)
		deviates("no event at the responder");
}

static void refuse(void)
{
	struct end *a = faulty_pair(), *b = a->peer;
	struct outcome outcome = variant_outcome(a);
	struct ibv_send_wr *wr = faulty_request(a);
	struct ibv_recv_wr *recv = faulty_receive(b);
	bool shared = variant("srq") || variant("xrc");

	post_receive(b, variant("unready") ? NULL : recv);
	post(a, wr);
	expect_done(a, wr, outcome.request);
	expect_state(a, outcome.request ? IBV_QPS_ERR : IBV_QPS_RTS);
	meet();
	if (outcome.receive == KEPT || (outcome.receive == FLUSHED && shared))
		expect_quiet(b);
	else
		expect_receive_error(b, recv, outcome.receive);
	expect_state(b, outcome.responder);
	if (outcome.event != NO_EVENT)
		expect_qp_event(b, outcome.event);
	if (b->type == IBV_QPT_UD)
		memcpy(b->shadow + 8192, b->buffer + 8192, GRH_SIZE);
	verify(b);
	if (outcome.request || outcome.responder != IBV_QPS_RTS)
		return;
	/* Only that message is lost. */
	if (outcome.receive != KEPT || variant("unready"))
		post_receive(b, recv = receive(b, 0, GRH_SIZE + LENGTH));
	transfer_posted(a, request(a, IBV_WR_SEND, 500, 0, 100), recv);
}

CASE(write, "key bounds rights disabled", "write-rc-2p write-rc-srq write-xrc write-uc")
{
	refuse();
}

CASE(write_with_immediate, "key bounds rights disabled unready",
     "writeimm-rc-2p writeimm-rc-srq writeimm-xrc writeimm-uc")
{
	refuse();
}

CASE(read, "key bounds rights disabled resources", "read-rc-2p read-xrc")
{
	refuse();
}

CASE(atomic, "key bounds rights disabled resources", "add-rc-2p swap-rc add-xrc")
{
	refuse();
}

CASE(long_write, "mtu", "write-rc-2p write-xrc")
{
	refuse();
}

CASE(send, "short lkey unready",
     "send-rc-2p sendimm-rc send-rc-srq send-xrc send-ud-2p sendimm-ud send-ud-srq")
{
	refuse();
}

/* Devices differ over a UC receive that is too short. */
CASE(unreliable_send, "lkey unready", "send-uc sendimm-uc-2p")
{
	refuse();
}

/* The local buffer is needed only for the answer, so the responder's error comes first. */
CASE(both_keys_are_wrong, "read add", "rc rc-2p xrc")
{
	struct end *a = faulty_pair();
	struct ibv_send_wr *wr = request(a, variant_opcode(), 0, 0, 8);

	aim(wr, (uintptr_t)a->peer->buffer, ibv_inc_rkey(a->peer->card.rkey));
	wr->sg_list->lkey = ibv_inc_rkey(a->card.lkey);
	expect_failure(a, wr, IBV_WC_REM_ACCESS_ERR);
	expect_state(a->peer, IBV_QPS_ERR);
}

/* For the same reason, an atomic whose result has nowhere to go has been carried out. */
CASE(atomic_with_a_wrong_local_key, "rc rc-2p xrc")
{
	struct end *a = faulty_pair();
	struct ibv_send_wr *wr = request(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 8);

	wr->sg_list->lkey = ibv_inc_rkey(a->card.lkey);
	*(uint64_t *)a->peer->shadow += wr->wr.atomic.compare_add;
	expect_failure(a, wr, IBV_WC_LOC_PROT_ERR);
	expect_state(a->peer, IBV_QPS_RTS);
}
