/* Queue pairs, their XRC domains, and addresses. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define CLASSIC_ATTRIBUTES (IBV_QP_DEST_QPN * 2 - 1)

/* `mask` has the optional parts that the command knows. */
static struct ibv_qp_init_attr_ex *an_init_attr(uint32_t mask)
{
	struct ibv_qp_init_attr_ex *attr = NEW(ibv_qp_init_attr_ex);

	attr->qp_type = ONE_OF(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET, IBV_QPT_DRIVER,
			       IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV, IBV_QPT_RC + below(10));
	attr->comp_mask = (some_of(mask) & ~IBV_QP_INIT_ATTR_PD) | (one_in(16) ? any32() & 0x7f : 0);
	attr->comp_mask |= mostly(attr->qp_type == IBV_QPT_XRC_RECV ? IBV_QP_INIT_ATTR_XRCD :
								      IBV_QP_INIT_ATTR_PD);
	attr->sq_sig_all = below(2);
	attr->create_flags = some_of(IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | IBV_QP_CREATE_SCATTER_FCS |
				     IBV_QP_CREATE_CVLAN_STRIPPING | IBV_QP_CREATE_SOURCE_QPN |
				     IBV_QP_CREATE_PCI_WRITE_END_PADDING);
	attr->send_cq = a_cq();
	attr->recv_cq = attr->qp_type == IBV_QPT_XRC_SEND ? MAYBE(a_cq()) : a_cq();
	attr->srq = MAYBE(a_srq());
	/* What the mask leaves out stays a wild pointer. */
	if (attr->comp_mask & IBV_QP_INIT_ATTR_PD)
		attr->pd = AN(ibv_pd);
	if (attr->comp_mask & IBV_QP_INIT_ATTR_XRCD)
		attr->xrcd = &AN(verbs_xrcd)->base;
	if (attr->comp_mask & IBV_QP_INIT_ATTR_IND_TABLE)
		attr->rwq_ind_tbl = AN(ibv_rwq_ind_table);
	return attr;
}

CASE(ibv_cmd_create_qp)
{
	struct ibv_qp_init_attr *attr = NEW(ibv_qp_init_attr);

	memcpy(attr, an_init_attr(0), sizeof(*attr));
	CALL(AN(ibv_pd), NEW(ibv_qp), attr, OR_NONE(CMD(create_qp)), METHOD_RESP(create_qp_resp));
}

CASE(ibv_cmd_create_qp_ex)
{
	CALL(context, NEW(verbs_qp),
	     an_init_attr(IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS),
	     OR_NONE(CMD(create_qp)), METHOD_RESP(create_qp_resp));
}

CASE(ibv_cmd_create_qp_ex2)
{
	struct ibv_qp_init_attr_ex *attr = an_init_attr(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS * 2 - 1);

	if (attr->qp_type == IBV_QPT_XRC_RECV)
		attr->comp_mask &= ~IBV_QP_INIT_ATTR_IND_TABLE; /* UNUSED_FIELDS_SENT */
	/* A QP that spreads packets over work queues receives nothing itself, and need not send. */
	if (attr->comp_mask & IBV_QP_INIT_ATTR_IND_TABLE && !one_in(6)) {
		attr->cap.max_recv_wr = attr->cap.max_recv_sge = 0;
		attr->recv_cq = NULL;
		attr->srq = NULL;
		attr->send_cq = MAYBE(attr->send_cq);
		attr->cap.max_send_wr *= attr->send_cq && one_in(2);
	}
	CALL(context, NEW(verbs_qp), attr, OR_NONE(CMD_EX(ex_create_qp)),
	     METHOD_RESP_EX(ex_create_qp_resp), RELEASE >= 64 ? CHAIN(QP, QP_CREATE) : (void *)1);
}

CASE(ibv_cmd_open_xrcd)
{
	struct ibv_xrcd_init_attr *attr = NEW(ibv_xrcd_init_attr);
	size_t size = one_in(4) ? offsetof(struct verbs_xrcd, handle) : sizeof(struct verbs_xrcd);

	attr->comp_mask = mostly(IBV_XRCD_INIT_ATTR_RESERVED - 1) | some_of(IBV_XRCD_INIT_ATTR_OFLAGS);
	CALL(context, allocate("verbs_xrcd", size), size, attr, CMD(open_xrcd), RESP(open_xrcd_resp));
}

CASE(ibv_cmd_open_qp)
{
	struct ibv_qp_open_attr *attr = NEW(ibv_qp_open_attr);
	size_t size = one_in(4) ? offsetof(struct verbs_qp, xrcd) : sizeof(struct verbs_qp);

	attr->comp_mask = mostly(IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE);
	attr->comp_mask |= some_of(IBV_QP_OPEN_ATTR_CONTEXT | IBV_QP_OPEN_ATTR_TYPE);
	attr->xrcd = &AN(verbs_xrcd)->base;
	attr->qp_type = below(256);
	CALL(context, allocate("verbs_qp", size), size, attr, CMD(open_qp), RESP(create_qp_resp));
}

static void state_signalling(void *reply, size_t size)
{
	(void)size;
	((struct ib_uverbs_query_qp_resp *)reply)->sq_sig_all %= 2;
}

CASE(ibv_cmd_query_qp)
{
	struct ibv_qp_attr *attr = PADDED_NEW(ibv_qp_attr);

	attr->en_sqd_async_notify = attr->rate_limit = 0; /* RESULTS_LEFT_UNSET */
	kernel.shape_reply = state_signalling;
	CALL(a_qp(), attr, some_of(IBV_QP_RATE_LIMIT - 1), PADDED_NEW(ibv_qp_init_attr),
	     QUERY_CMD(query_qp));
}

CASE(ibv_cmd_modify_qp)
{
	CALL(a_qp(), a_qp_attr(), some_of(IBV_QP_RATE_LIMIT - 1), CMD(modify_qp));
}

CASE(ibv_cmd_modify_qp_ex)
{
	CALL(a_qp(), a_qp_attr(), some_of(CLASSIC_ATTRIBUTES | IBV_QP_RATE_LIMIT),
	     CMD_EX(ex_modify_qp), RESP_EX(ex_modify_qp_resp));
}

CASE(ibv_cmd_create_ah)
{
	CALL(AN(ibv_pd), NEW(ibv_ah), NEW(ibv_ah_attr), RESP(create_ah_resp));
}

CASE(ibv_cmd_attach_mcast)
{
	CALL(a_qp(), allocate("gid", sizeof(union ibv_gid)), below(1 << 16));
}
CASE_LIKE(ibv_cmd_detach_mcast, ibv_cmd_attach_mcast)
