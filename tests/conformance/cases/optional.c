/* Features that few devices have: each works, or answers EOPNOTSUPP and the case skips. */
#include "fixture/vendor.h"
#include "fixture/work.h"

#include <fcntl.h>

static struct ibv_device_attr_ex capabilities(void)
{
	struct ibv_device_attr_ex caps;

	OK(ibv_query_device_ex(context(), NULL, &caps));
	return caps;
}

/* A limit of zero and a refusal go together. */
CASE(absent_objects_are_refused)
{
	struct ibv_srq_init_attr srq = { .attr = { 1, 1, 0 } };
	struct ibv_ah_attr path = path_to_self();
	struct ibv_pd *pd = new_pd();

	NEED(!(dut()->attr.max_srq && dut()->attr.max_ah && dut()->attr.max_mw), "none is absent");
	if (!dut()->attr.max_srq)
		FAILS_WITH(ibv_create_srq(pd, &srq), NULL, EOPNOTSUPP);
	if (!dut()->attr.max_ah)
		FAILS_WITH(ibv_create_ah(pd, &path), NULL, EOPNOTSUPP);
	if (!dut()->attr.max_mw)
		FAILS_WITH(ibv_alloc_mw(pd, IBV_MW_TYPE_1), NULL, EOPNOTSUPP);
}

CASE(xrc)
{
	struct ibv_xrcd_init_attr domain = {
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT,
	};
	struct ibv_xrcd *xrcd = OWN_OR_SKIP(ibv_open_xrcd(context(), &domain));
	struct ibv_srq_init_attr_ex srq = {
		.attr = { 4, 1, 0 }, .srq_type = IBV_SRQT_XRC, .pd = new_pd(), .xrcd = xrcd,
		.cq = new_cq(4, NULL),
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
			     IBV_SRQ_INIT_ATTR_CQ,
	};
	struct ibv_qp_init_attr_ex target = {
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd,
	};
	struct ibv_qp_open_attr again = {
		IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		OWN(ibv_create_qp_ex(context(), &target))->qp_num, xrcd, NULL, IBV_QPT_XRC_RECV,
	};
	uint32_t number;

	OK(ibv_get_srq_num(OWN(ibv_create_srq_ex(context(), &srq)), &number));
	CHECK_EQ(OWN(ibv_open_qp(context(), &again))->qp_num, again.qp_num);
	CHECK_EQ(ibv_close_xrcd(xrcd), EBUSY);
}

CASE(plain_srq_has_no_number_or_tags)
{
	struct ibv_srq *srq = new_srq(new_pd(), 1);
	struct ibv_ops_wr operation = { .opcode = IBV_WR_TAG_SYNC }, *bad;
	uint32_t number;
	int error;

	/* libmlx5 tells that of any SRQ. */
	CHECK(ibv_get_srq_num(srq, &number) == EOPNOTSUPP || is_mlx5());
	NEED(!capabilities().tm_caps.max_ops, "the device matches tags");
	error = ibv_post_srq_ops(srq, &operation, &bad);
	CHECK(error == EOPNOTSUPP || (error == EINVAL && is_mlx5()));
}

CASE(work_queue)
{
	struct end *end = new_end((struct shape){});
	struct ibv_wq_init_attr init = {
		.wq_type = IBV_WQT_RQ, .max_wr = 4, .max_sge = 1, .pd = end->pd, .cq = end->recv_cq,
	};
	struct ibv_wq *wq = OWN_OR_SKIP(ibv_create_wq(context(), &init));
	struct ibv_rwq_ind_table_init_attr table = { .ind_tbl = &wq };
	struct ibv_recv_wr *bad;

	CHECK(wq->state == IBV_WQS_RESET && wq->pd == end->pd && wq->cq == end->recv_cq);
	OK(ibv_modify_wq(wq, &(struct ibv_wq_attr){ IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY }));
	OK(ibv_post_wq_recv(wq, receive(end, 0, 100), &bad));
	OWN(ibv_create_rwq_ind_table(context(), &table));
	CHECK_EQ(ibv_destroy_wq(wq), EBUSY);
}

CASE(flow, "ud")
{
	struct ibv_flow_attr rule = {
		.type = IBV_FLOW_ATTR_MC_DEFAULT, .size = sizeof(rule), .port = options.port,
	};
	struct end *end = new_end((struct shape){});

	move_to(end, IBV_QPS_INIT);
	CHECK(OWN_OR_SKIP(ibv_create_flow(end->qp, &rule))->context == context());
}

CASE(esp_action)
{
	struct ibv_flow_action_esp_keymat_aes_gcm key = { .icv_len = 16, .key_len = 16 };
	struct ibv_flow_action_esp esp = { .spi = 1 };
	struct ibv_flow_action_esp_attr attr = {
		.esp_attr = &esp, .keymat_proto = IBV_FLOW_ACTION_ESP_KEYMAT_AES_GCM,
		.keymat_len = sizeof(key), .keymat_ptr = &key,
	};
	struct ibv_flow_action *action = OWN_OR_SKIP(ibv_create_flow_action_esp(context(), &attr));

	attr = (struct ibv_flow_action_esp_attr){ .esp_attr = &esp };
	OK_OR_SKIP(ibv_modify_flow_action_esp(action, &attr));
}

CASE(counters)
{
	struct ibv_counters_init_attr init = {};
	struct ibv_counters *counters = OWN_OR_SKIP(ibv_create_counters(context(), &init));
	uint64_t value;

	OK(ibv_attach_counters_point_flow(counters, &(struct ibv_counter_attach_attr){}, NULL));
	CHECK_EQ(ibv_read_counters(counters, &value, 1, 0), EINVAL);	/* no flow uses them yet */
}

CASE(device_memory)
{
	struct ibv_dm *dm = new_device_memory(64), *imported;
	char text[8] = "device!", copy[8];

	OK(ibv_memcpy_to_dm(dm, 8, text, sizeof(text)));
	OWN(ibv_reg_dm_mr(new_pd(), dm, 0, 64, IBV_ACCESS_ZERO_BASED));
	CHECK((imported = ibv_import_dm(context(), dm->handle)));
	OK(ibv_memcpy_from_dm(copy, imported, 8, sizeof(copy)));
	CHECK_STR(copy, text);
	ibv_unimport_dm(imported);
}

CASE(device_memory_cannot_be_imported_if_absent)
{
	NEED(!capabilities().max_dm_size, "the device has memory");
	CHECK(!ibv_import_dm(context(), 0) && is_absent(errno));
}

CASE(thread_domain)
{
	CHECK(OWN_OR_SKIP(ibv_alloc_td(context(), &(struct ibv_td_init_attr){}))->context == context());
}

CASE(parent_domain)
{
	struct ibv_parent_domain_init_attr attr = { .pd = new_pd() };
	struct ibv_pd *parent = OWN_OR_SKIP(ibv_alloc_parent_domain(context(), &attr));

	CHECK(OWN(ibv_reg_mr(parent, scratch(8), 8, 0))->pd == parent);
}

CASE(import_context)
{
	struct end *end = new_end((struct shape){});
	struct ibv_context *twin;
	struct ibv_pd *pd;

	FAILS_WITH(ibv_import_device(-1), NULL, EINVAL);
	need_kernel_device();
	NEED(!is_emulated(), "the emulator imports no contexts");
	twin = OWN_OR_SKIP(ibv_import_device(dup(context()->cmd_fd)));
	CHECK((pd = ibv_import_pd(twin, end->pd->handle)));
	ibv_unimport_pd(pd);
}

CASE(import_objects, "pd mr")
{
	struct end *end = new_end((struct shape){});
	struct ibv_pd *pd = variant("pd") ? ibv_import_pd(context(), end->pd->handle) : NULL;
	struct ibv_mr *mr = variant("mr") ? ibv_import_mr(end->pd, end->mr->handle) : NULL;

	if (pd) {
		CHECK_EQ(pd->handle, end->pd->handle);
		ibv_unimport_pd(pd);
	} else if (mr) {
		CHECK(mr->lkey == end->card.lkey && mr->length == end->size);
		ibv_unimport_mr(mr);
	} else {
		CHECK(is_absent(errno));
		skip("importing: EOPNOTSUPP");
	}
}

CASE(ece)
{
	struct ibv_qp *qp = new_end((struct shape){})->qp;
	struct ibv_ece ece = {};

	CHECK_EQ(ibv_set_ece(qp, &ece), EOPNOTSUPP);	/* no vendor */
	OK_OR_SKIP(ibv_query_ece(qp, &ece));
	OK_OR_SKIP(ibv_set_ece(qp, &ece));
}

CASE(rate_limit)
{
	struct ibv_qp_rate_limit_attr limit = { .rate_limit = 1000 };
	struct ibv_qp *qp = new_end((struct shape){})->qp;

	NEED(!capabilities().packet_pacing_caps.qp_rate_limit_max, "the device paces packets");
	CHECK_EQ(ibv_modify_qp_rate_limit(qp, &limit), EOPNOTSUPP);
}

CASE(clock)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	OK_OR_SKIP(ibv_query_rt_values_ex(context(), &values));
	CHECK(values.comp_mask == IBV_VALUES_MASK_RAW_CLOCK);
	CHECK(values.raw_clock.tv_sec || values.raw_clock.tv_nsec);
}

CASE(atomic_write, "ex")
{
	struct end *a = connected_pair((struct shape){ .send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE });
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 64, 8);
	struct ibv_wc wc;

	ibv_wr_start(a->qp_ex);
	a->qp_ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_atomic_write(a->qp_ex, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, a->buffer);
	OK(ibv_wr_complete(a->qp_ex));
	model(a, wr, NULL);
	wc = await_completion(a->send_cq);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_ATOMIC_WRITE);
}
