/* Counters of flows and of completions. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

CASE(ibv_cmd_create_counters)
{
	struct ibv_counters_init_attr *attr = NEW(ibv_counters_init_attr);

	attr->comp_mask = some_of(0);
	CALL(context, attr, NEW(verbs_counters), CHAIN(COUNTERS, COUNTERS_CREATE));
}

CASE(ibv_cmd_read_counters)
{
	/* 8192 values are more than an attribute can hold. */
	size_t count = ONE_OF(0, 1, 1, 2, 2, 9, 9, 8192);

	CALL(AN(verbs_counters), allocate("values", count * sizeof(uint64_t)), count, any32(),
	     CHAIN(COUNTERS, COUNTERS_READ));
}

#if RELEASE >= 65
CASE(ibv_cmd_query_comp_cntr_caps)
{
	size_t size = sizeof(struct ibv_comp_cntr_caps) + ONE_OF(0, 0, 0, 8, -4);

	CALL(context, allocate("capabilities", size), size);
}

CASE(ibv_cmd_create_comp_cntr)
{
	CALL(context, NEW(ibv_comp_cntr), chain(OBJECT_COMP_CNTR, 0));
}

CASE(ibv_cmd_qp_attach_comp_cntr)
{
	CALL(a_qp(), AN(ibv_comp_cntr), NEW(ibv_qp_attach_comp_cntr_attr));
}

CASE(ibv_cmd_set_comp_cntr)
{
	CALL(AN(ibv_comp_cntr), any64());
}
CASE_LIKE(ibv_cmd_set_err_comp_cntr, ibv_cmd_set_comp_cntr)
CASE_LIKE(ibv_cmd_inc_comp_cntr, ibv_cmd_set_comp_cntr)
CASE_LIKE(ibv_cmd_inc_err_comp_cntr, ibv_cmd_set_comp_cntr)

CASE(ibv_cmd_read_comp_cntr)
{
	CALL(AN(ibv_comp_cntr), allocate("value", sizeof(uint64_t)));
}
CASE_LIKE(ibv_cmd_read_err_comp_cntr, ibv_cmd_read_comp_cntr)
#endif
