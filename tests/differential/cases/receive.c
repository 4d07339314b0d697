/* Shared receive queues, work queues, and the tables that spread packets over those. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

CASE(ibv_cmd_create_srq)
{
	struct ibv_pd *pd = AN(ibv_pd);
	struct ibv_srq *srq = NEW(ibv_srq);

	if (RELEASE < 65)
		srq->pd = pd; /* RESULTS_LEFT_UNSET */
	CALL(pd, srq, NEW(ibv_srq_init_attr), OR_NONE(CMD(create_srq)),
	     METHOD_RESP(create_srq_resp));
}

CASE(ibv_cmd_create_srq_ex)
{
	static const uint32_t needs[] = {
		[IBV_SRQT_XRC] = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_XRCD,
		[IBV_SRQT_TM] = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM,
	};
	struct ibv_srq_init_attr_ex *attr = NEW(ibv_srq_init_attr_ex);
	struct verbs_srq *srq = NEW(verbs_srq);

	attr->srq_type = below(COUNT(needs));
	attr->comp_mask = mostly(IBV_SRQ_INIT_ATTR_PD | needs[attr->srq_type]);
	attr->comp_mask |= some_of(IBV_SRQ_INIT_ATTR_RESERVED - 1);
	attr->tm_cap.max_num_tags *= !one_in(8);
	if (attr->comp_mask & IBV_SRQ_INIT_ATTR_PD)
		attr->pd = AN(ibv_pd);
	if (attr->comp_mask & IBV_SRQ_INIT_ATTR_XRCD)
		attr->xrcd = &AN(verbs_xrcd)->base;
	if (attr->comp_mask & IBV_SRQ_INIT_ATTR_CQ)
		attr->cq = a_cq();
	if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) && make_up_for(UNUSED_FIELDS_SENT))
		attr->srq_type = IBV_SRQT_BASIC;
	/* RESULTS_LEFT_UNSET */
	if (RELEASE < 65)
		srq->base.pd = attr->pd;
	if (kernel.age && (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) || !attr->srq_type)) {
		srq->type = IBV_SRQT_BASIC;
		srq->cq = attr->cq;
	}
	CALL(context, srq, attr, OR_NONE(CMD(create_xsrq)), METHOD_RESP(create_srq_resp));
}

CASE(ibv_cmd_modify_srq)
{
	struct ibv_srq_attr *attr = NEW(ibv_srq_attr);
	uint32_t mask = some_of(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT);

	if (make_up_for(UNUSED_FIELDS_SENT)) {
		attr->max_wr *= !!(mask & IBV_SRQ_MAX_WR);
		attr->srq_limit *= !!(mask & IBV_SRQ_LIMIT);
	}
	CALL(a_srq(), attr, mask, CMD(modify_srq));
}

CASE(ibv_cmd_query_srq)
{
	CALL(a_srq(), NEW(ibv_srq_attr), QUERY_CMD(query_srq));
}

CASE(ibv_cmd_create_wq)
{
	struct ibv_wq_init_attr *attr = NEW(ibv_wq_init_attr);

	attr->wq_type = below(2);
	attr->pd = AN(ibv_pd);
	attr->cq = a_cq();
	attr->comp_mask = some_of(IBV_WQ_INIT_ATTR_FLAGS);
	attr->create_flags = some_of(IBV_WQ_FLAGS_RESERVED - 1);
	if (!(attr->comp_mask & IBV_WQ_INIT_ATTR_FLAGS) && make_up_for(UNUSED_FIELDS_SENT))
		attr->create_flags = 0;
	CALL(context, attr, NEW(ibv_wq), OR_NONE(CMD_EX(ex_create_wq)),
	     METHOD_RESP_EX(ex_create_wq_resp));
}

CASE(ibv_cmd_modify_wq)
{
	struct ibv_wq_attr *attr = NEW(ibv_wq_attr);

	attr->attr_mask = some_of(IBV_WQ_ATTR_RESERVED - 1);
	attr->flags_mask = some_of(IBV_WQ_FLAGS_RESERVED - 1);
	CALL(a_wq(), attr, CMD_EX(ex_modify_wq));
}

static void state_length(void *bytes, size_t size)
{
	struct ib_uverbs_ex_create_rwq_ind_table_resp *reply = bytes;

	reply->response_length = reply->response_length % 8 ? size : sizeof(*reply) - 4;
}

CASE(ibv_cmd_create_rwq_ind_table)
{
	struct ibv_rwq_ind_table_init_attr *attr = NEW(ibv_rwq_ind_table_init_attr);

	attr->comp_mask = some_of(0);
	attr->log_ind_tbl_size = ONE_OF(0, 1, 2, 3, 8);
	attr->ind_tbl = allocate("table", sizeof(void *) << attr->log_ind_tbl_size);
	for (int i = 0; i < 1 << attr->log_ind_tbl_size; i++)
		attr->ind_tbl[i] = i < 16 ? a_wq() : attr->ind_tbl[below(16)];
	kernel.shape_reply = state_length;
	CALL(context, attr, NEW(ibv_rwq_ind_table), RESP_EX(ex_create_rwq_ind_table_resp));
}
