/* Protection domains, regions, windows and device memory. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define ACCESS (any32() & (0x3ff | IBV_ACCESS_OPTIONAL_RANGE))

/* NULL and SIZE_MAX together mean the whole address space. */
static void *an_address(void)
{
	return one_in(4) ? NULL : (void *)any64();
}

static size_t a_length(void)
{
	return one_in(4) ? SIZE_MAX : any64();
}

CASE(ibv_cmd_alloc_pd)
{
	CALL(context, NEW(ibv_pd), CMD(alloc_pd), RESP(alloc_pd_resp));
}

CASE(ibv_cmd_reg_mr)
{
	CALL(AN(ibv_pd), an_address(), a_length(), any64(), ACCESS, NEW(verbs_mr), CMD(reg_mr),
	     RESP(reg_mr_resp));
}

/* The one command with eleven arguments. */
static int rereg_mr(struct verbs_mr *mr, uint32_t flags, struct ibv_pd *pd, void *command,
		    size_t command_size, void *reply, size_t reply_size)
{
	int (*function)(void *, uint32_t, void *, size_t, uint64_t, int, void *, void *, size_t,
			void *, size_t) = private_symbol("ibv_cmd_rereg_mr");

	return function(mr, flags, an_address(), a_length(), any64(), ACCESS, pd, command,
			command_size, reply, reply_size);
}

CASE(ibv_cmd_rereg_mr)
{
	uint32_t flags = some_of(IBV_REREG_MR_FLAGS_SUPPORTED);
	struct ibv_pd *pd = flags & IBV_REREG_MR_CHANGE_PD ? AN(ibv_pd) : NULL;

	OBSERVE(AN_ERRNO, rereg_mr, AN(verbs_mr), flags, pd, CMD(rereg_mr), RESP(rereg_mr_resp));
}

CASE(ibv_cmd_query_mr)
{
	CALL(AN(ibv_pd), NEW(verbs_mr), any32());
}

CASE(ibv_cmd_advise_mr)
{
	/* 4096 entries are more than an attribute can hold. */
	size_t count = ONE_OF(1, 1, 2, 3, 7, 7, 40, 4096);

	CALL(AN(ibv_pd), below(4), any32(), allocate("list", count * CORE(sge)), count);
}

CASE(ibv_cmd_reg_dmabuf_mr)
{
	/* Before 54 there is no last argument, and this is what its register happens to hold. */
	CALL(AN(ibv_pd), any64(), any64(), any64(), below(1000), ACCESS, NEW(verbs_mr),
	     RELEASE >= 54 ? CHAIN(MR, REG_DMABUF_MR) : (void *)1);
}

CASE(ibv_cmd_alloc_mw)
{
	CALL(AN(ibv_pd), below(256), NEW(ibv_mw), CMD(alloc_mw), RESP(alloc_mw_resp));
}

CASE(ibv_cmd_alloc_dm)
{
	CALL(context, NEW(ibv_alloc_dm_attr), NEW(verbs_dm), CHAIN(DM, DM_ALLOC));
}

CASE(ibv_cmd_reg_dm_mr)
{
	CALL(AN(ibv_pd), AN(verbs_dm), any64(), any64(), ACCESS | mostly(IBV_ACCESS_ZERO_BASED),
	     NEW(verbs_mr), CHAIN(MR, DM_MR_REG));
}

#if RELEASE >= 59
CASE(ibv_cmd_reg_mr_ex)
{
	struct ibv_mr_init_attr *attr = NEW(ibv_mr_init_attr);
	struct verbs_mr *mr = NEW(verbs_mr);
	uint32_t source = ONE_OF(IBV_REG_MR_MASK_ADDR, IBV_REG_MR_MASK_ADDR, some_of(0x1f),
				 IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET);

	attr->comp_mask = source | (any32() & (IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_DMAH));
	attr->addr = an_address();
	attr->length = a_length();
	attr->access = ACCESS;
	attr->fd = one_in(8) ? -1 : (int)below(1000);
	if (attr->comp_mask & IBV_REG_MR_MASK_DMAH)
		attr->dmah = &AN(verbs_dmah)->base;
	if (RELEASE < 63)
		mr->access = attr->access; /* RESULTS_LEFT_UNSET */
	/* OLDER_REGISTRATION */
	if (RELEASE >= 64 || kernel.age == EVERYTHING)
		CALL(AN(ibv_pd), mr, attr);
}

CASE(ibv_cmd_alloc_dmah)
{
	CALL(context, NEW(verbs_dmah), NEW(ibv_dmah_init_attr));
}
#endif

#if RELEASE >= 62
CASE(ibv_cmd_export_dmabuf_fd)
{
	close(CALL_FOR(A_COUNT, context, any64()));
}
#endif
