/*
 * What the manager does for features that only adapters have. The device is made to pretend, so
 * these cases show which verbs are called and with what, and no traffic.
 */
#include "fixture/cm.h"

#include <dlfcn.h>
#include <fcntl.h>

enum { VENDOR = 0x02c04f, CALLER_OFFERS = 0x0ff0, CALLEE_OFFERS = 0x3c3c };

/* While a case sets next_options, each new QP has those, and keeps what it shares with its peer's. */
static struct pretended {
	struct ibv_qp *qp;
	uint32_t options;
} pretended[2];
static uint32_t next_options;

static struct pretended *pretence_for(struct ibv_qp *qp)
{
	struct pretended *found = &pretended[pretended[0].qp && pretended[0].qp != qp];

	if (!found->qp)
		*found = (struct pretended){ qp, next_options };
	return found;
}

static int pass_on(const char *name, struct ibv_qp *qp, struct ibv_ece *ece)
{
	return ((int (*)(struct ibv_qp *, struct ibv_ece *))dlsym(RTLD_NEXT, name))(qp, ece);
}

/* These two come before the library's, for librdmacm and for every case. */
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (!next_options)
		return pass_on(__func__, qp, ece);
	*ece = (struct ibv_ece){ VENDOR, pretence_for(qp)->options, 0 };
	return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (!next_options)
		return pass_on(__func__, qp, ece);
	CHECK_EQ(ece->vendor_id, VENDOR);
	CHECK(attributes_of(qp).qp_state < IBV_QPS_RTR);
	pretence_for(qp)->options &= ece->options;
	return 0;
}

CASE(both_qps_get_the_shared_ece_options)
{
	struct link link = routed_link();

	need_ib_transport();
	next_options = CALLER_OFFERS;
	with_qp(link.caller);
	send_request(&link, terms(0));
	next_options = CALLEE_OFFERS;
	accept_request(&link, terms(0));
	CHECK_EQ(pretence_for(link.callee->qp)->options, CALLER_OFFERS & CALLEE_OFFERS);
	CHECK_EQ(pretence_for(link.caller->qp)->options, CALLER_OFFERS & CALLEE_OFFERS);
}

static struct ibv_xrcd domain;
static struct ibv_srq_init_attr_ex srq_asked;
static struct ibv_qp_init_attr_ex qp_asked;

static struct ibv_xrcd *open_xrcd(struct ibv_context *verbs, struct ibv_xrcd_init_attr *init)
{
	CHECK(!domain.context && init->fd == -1 && init->oflags == O_CREAT);
	domain.context = verbs;
	return &domain;
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
	CHECK(xrcd == &domain);
	return 0;
}

static struct ibv_srq *create_srq(struct ibv_context *verbs, struct ibv_srq_init_attr_ex *init)
{
	CHECK(verbs == init->pd->context);
	srq_asked = *init;
	return ibv_create_srq(init->pd, &(struct ibv_srq_init_attr){ .attr = init->attr });
}

static struct ibv_qp *create_qp(struct ibv_context *verbs, struct ibv_qp_init_attr_ex *init)
{
	struct ibv_qp_init_attr plain = small_qp(IBV_QPT_RC, init->recv_cq);

	CHECK(verbs == init->pd->context);
	qp_asked = *init;
	return ibv_create_qp(init->pd, &plain);
}

CASE(xrc_receiver_has_one_domain_and_its_srq_keeps_the_cq)
{
	struct sockaddr *address = reachable_address();
	struct rdma_addrinfo info = {
		.ai_flags = RAI_PASSIVE, .ai_qp_type = IBV_QPT_XRC_RECV, .ai_port_space = RDMA_PS_IB,
		.ai_src_addr = address, .ai_src_len = size_of(address),
	};
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_XRC_RECV };
	struct verbs_context *slots;
	struct rdma_cm_id *id;

	need_ib_transport();
	NEED(dut()->attr.max_srq, "no SRQs");
	OK(rdma_create_ep(&id, &info, NULL, NULL));
	slots = verbs_get_ctx(id->verbs);
	slots->open_xrcd = open_xrcd;
	slots->close_xrcd = close_xrcd;
	slots->create_srq_ex = create_srq;
	slots->create_qp_ex = create_qp;

	OK(rdma_create_srq(id, NULL, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } }));
	CHECK(srq_asked.srq_type == IBV_SRQT_XRC && srq_asked.pd == id->pd);
	CHECK(srq_asked.comp_mask & IBV_SRQ_INIT_ATTR_XRCD && srq_asked.xrcd == &domain);
	CHECK(srq_asked.comp_mask & IBV_SRQ_INIT_ATTR_CQ && id->recv_cq && srq_asked.cq == id->recv_cq);
	OK(rdma_create_qp(id, NULL, &init));
	CHECK(qp_asked.qp_type == IBV_QPT_XRC_RECV && qp_asked.srq == id->srq);
	CHECK(qp_asked.comp_mask & IBV_QP_INIT_ATTR_XRCD && qp_asked.xrcd == &domain);

	rdma_destroy_qp(id);
	CHECK(id->recv_cq == srq_asked.cq);
	rdma_destroy_srq(id);
	CHECK(!id->recv_cq && !id->recv_cq_channel);
	rdma_destroy_ep(id);
}
