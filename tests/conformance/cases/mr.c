/* Registering and re-registering memory. */
#include "fixture/fakehca.h"
#include "fixture/memlock.h"
#include "fixture/work.h"

#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

/* Writes from `a` to `offset` of its peer, which the region knows as `address`. */
static void write_through(struct end *a, const struct ibv_mr *mr, uint64_t address, size_t offset)
{
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, offset, offset, 5000);

	model(a, wr, NULL);
	aim(wr, address, mr->rkey);
	post(a, wr);
	expect_done(a, wr, IBV_WC_SUCCESS);
	verify(a->peer);
}

static void expect_no_write(struct end *a, const struct ibv_mr *mr, uint64_t address)
{
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, 8);

	aim(wr, address, mr->rkey);
	if (!is_iwarp())
		expect_failure(a, wr, IBV_WC_REM_ACCESS_ERR);
}

CASE(fields, "ioctl noioctl")
{
	struct ibv_pd *pd = new_pd();
	uint8_t *bytes = scratch(100);
	struct ibv_mr *mr = OWN(ibv_reg_mr(pd, bytes + 1, 99, IBV_ACCESS_LOCAL_WRITE));

	CHECK(mr->context == context() && mr->pd == pd && mr->addr == bytes + 1 && mr->length == 99);
	CHECK(OWN(ibv_reg_mr(pd, bytes + 1, 99, IBV_ACCESS_LOCAL_WRITE))->lkey != mr->lkey);
}

CASE(bad_access_flags)
{
	struct ibv_pd *pd = new_pd();

	FAILS_WITH(ibv_reg_mr(pd, scratch(8), 8, IBV_ACCESS_REMOTE_WRITE), NULL, EINVAL);
	FAILS_WITH(ibv_reg_mr(pd, scratch(8), 8, IBV_ACCESS_REMOTE_ATOMIC), NULL, EINVAL);
	FAILS_WITH(ibv_reg_mr(pd, scratch(8), 8, 1 << 15), NULL, EINVAL);
}

CASE(optional_flags_are_harmless, "ioctl noioctl")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;

	write_through(a, region(b, 0, b->size, full_access() | IBV_ACCESS_RELAXED_ORDERING),
		      (uintptr_t)b->buffer, 0);
}

CASE(bad_memory, "unmapped readonly wraps")
{
	size_t page = page_size();
	struct ibv_pd *pd = new_pd();
	uint8_t *pages = new_pages(3 * page);

	NEED(!is_fakehca(), "fakehca pins no memory");
	if (variant("unmapped"))
		OK(munmap(pages + page, page));
	if (variant("readonly"))
		OK(mprotect(pages + page, page, PROT_READ));
	CHECK(!ibv_reg_mr(pd, pages, variant("wraps") ? SIZE_MAX - page : 3 * page,
			  IBV_ACCESS_LOCAL_WRITE));
	CHECK(errno == (variant("wraps") ? EINVAL : EFAULT) || (variant("wraps") && errno == ENOMEM));
}

/* The kernel takes one unless it starts at a page boundary, where it would have no page. */
CASE(no_bytes)
{
	struct ibv_mr *mr = OWN(ibv_reg_mr(new_pd(), new_pages(page_size()) + 16, 0, full_access()));

	CHECK_EQ(mr->length, 0);
}

/* The handle is all that a kernel knows an object by. */
CASE(unknown_handle, "pd mr mw")
{
	struct ibv_pd *pd = new_pd();
	struct ibv_mr *mr = variant("mr") ? OWN(ibv_reg_mr(pd, new_pages(1), 1, 0)) : NULL;
	struct ibv_mw *mw = NULL;
	uint32_t *handle;
	int error;

	if (variant("mw")) {
		NEED(dut()->attr.max_mw, "no memory windows");
		mw = OWN(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	}
	handle = mr ? &mr->handle : mw ? &mw->handle : &pd->handle;
	*handle ^= 0xdeadbeef;
	error = mr ? ibv_dereg_mr(mr) : mw ? ibv_dealloc_mw(mw) : ibv_dealloc_pd(pd);
	CHECK_EQ(error, ENOENT);
	*handle ^= 0xdeadbeef;
}

CASE(locked_memory_limit)
{
	limit_locked_memory(64 << 10);
	FAILS_WITH(ibv_reg_mr(new_pd(), new_pages(1 << 20), 1 << 20, 0), NULL, ENOMEM);
}

/* The target's memory is of each kind that a program has. */
CASE(any_memory, "heap stack static shared", "rc rc-2p")
{
	enum { LENGTH = 5000 };
	static uint8_t global[LENGTH];
	static uint8_t *heap;
	uint8_t local[LENGTH] = {};
	uint8_t *shared = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	uint8_t *bytes = variant("heap") ? heap = calloc(1, LENGTH) : variant("stack") ? local :
			 variant("static") ? global : shared;
	struct end *a = connected_pair((struct shape){});
	struct ibv_send_wr *wr;
	struct ibv_mr *mr = NULL;
	uint32_t rkey = 0;

	if (a->peer->here)
		rkey = (mr = OWN(ibv_reg_mr(a->peer->pd, bytes, LENGTH, full_access())))->rkey;
	share(a->peer->here, &rkey, sizeof(rkey));
	wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, LENGTH);
	aim(wr, (uintptr_t)bytes, rkey);
	post(a, wr);
	expect_done(a, wr, IBV_WC_SUCCESS);
	if (mr) {
		EVENTUALLY(!memcmp(bytes, a->shadow, LENGTH));
		release(mr);
	}
	meet();
	free(heap);
}

CASE(iova, "high zero", "iova iova2")
{
	enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	uint64_t iova = variant("high") ? 0x1234ull << 32 : 0;
	size_t offset = -(uintptr_t)b->buffer & (page_size() - 1);
	uint8_t *page = b->buffer + offset;
	struct ibv_mr *mr = variant("iova") ?
		OWN_OR_SKIP(ibv_reg_mr_iova(b->pd, page, 20000, iova, ACCESS)) :
		OWN_OR_SKIP(ibv_reg_mr_iova2(b->pd, page, 20000, iova, ACCESS));
	struct ibv_send_wr *wr = request(b, IBV_WR_RDMA_WRITE, offset + 10000, 40000, 100);

	CHECK(mr->addr == page);
	/* The local key goes by the same addresses as the remote one. */
	model(b, wr, NULL);
	*wr->sg_list = (struct ibv_sge){ iova + 10000, 100, mr->lkey };
	post(b, wr);
	expect_done(b, wr, IBV_WC_SUCCESS);
	write_through(a, mr, iova + 333, offset + 333);
	expect_no_write(a, mr, (uintptr_t)page);
}

static void reregister(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address, int access)
{
	int result = ibv_rereg_mr(mr, flags, pd, address, address ? 10000 : 0, access);

	NEED(result != IBV_REREG_MR_ERR_CMD || errno != EOPNOTSUPP, "ibv_rereg_mr: EOPNOTSUPP");
	OK(result);
}

CASE(reregister, "access pd translation")
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_pd *other = new_pd();
	struct ibv_mr *mr = region(b, 0, 10000, full_access());

	write_through(a, mr, (uintptr_t)b->buffer, 0);
	if (variant("access")) {
		reregister(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, IBV_ACCESS_LOCAL_WRITE);
	} else if (variant("pd")) {
		reregister(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0);
		CHECK(mr->pd == other);
		CHECK_EQ(ibv_dealloc_pd(other), EBUSY);
	} else {
		reregister(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b->buffer + 20000, 0);
		CHECK(mr->addr == b->buffer + 20000 && mr->length == 10000);
		write_through(a, mr, (uintptr_t)mr->addr, 20000);
	}
	expect_no_write(a, mr, (uintptr_t)b->buffer + 6000);
}

CASE(reregister_checks_its_input)
{
	struct ibv_mr *mr = new_end((struct shape){})->mr;

	FAILS_WITH(ibv_rereg_mr(mr, 1 << 20, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT, EINVAL);
	FAILS_WITH(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, mr->addr, 0, 0),
		   IBV_REREG_MR_ERR_INPUT, EINVAL);
	FAILS_WITH(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, mr->pd, NULL, 0, IBV_ACCESS_LOCAL_WRITE),
		   IBV_REREG_MR_ERR_INPUT, EINVAL);
}

static bool pages_on_demand(void)
{
	struct ibv_device_attr_ex caps;

	OK(ibv_query_device_ex(context(), NULL, &caps));
	return caps.odp_caps.general_caps & IBV_ODP_SUPPORT;
}

/* The region follows the address, not the page: it reaches the one that replaces it. */
CASE(on_demand)
{
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	size_t offset = -(uintptr_t)b->buffer & (page_size() - 1);
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, offset, 200);
	struct ibv_mr *mr;

	NEED(pages_on_demand(), "no on-demand paging");
	release(b->mr);		/* which pins the pages */
	mr = region(b, 0, b->size, full_access() | IBV_ACCESS_ON_DEMAND);
	wr->wr.rdma.rkey = mr->rkey;
	transfer(a, wr, NULL);
	OK(madvise(b->buffer + offset, page_size(), MADV_DONTNEED));
	memset(b->shadow + offset, 0, page_size());
	transfer(a, wr, NULL);
	OK_OR_SKIP(ibv_advise_mr(b->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH,
				 &(struct ibv_sge){ (uintptr_t)b->buffer, 100, mr->lkey }, 1));
}

CASE(on_demand_is_refused_if_absent)
{
	struct end *end = new_end((struct shape){});

	NEED(!pages_on_demand(), "the device has on-demand paging");
	CHECK(!ibv_reg_mr(end->pd, end->buffer, 100, IBV_ACCESS_ON_DEMAND));
	CHECK(errno == EOPNOTSUPP || errno == EINVAL);
	CHECK(is_absent(ibv_advise_mr(end->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0,
				      &(struct ibv_sge){ (uintptr_t)end->buffer, 100, end->card.lkey }, 1)));
}

CASE(null_region)
{
	struct end *end = new_end((struct shape){});
	struct ibv_mr *mr = OWN_OR_SKIP(ibv_alloc_null_mr(end->pd));
	struct ibv_send_wr *wr = request(end, IBV_WR_RDMA_READ, 0, 1000, 100);

	bring_up_to(end, IBV_QPS_RTS);
	wr->sg_list->lkey = mr->lkey;
	post(end, wr);
	expect_done(end, wr, IBV_WC_SUCCESS);
	verify(end);
}

CASE(dmabuf)
{
	struct ibv_pd *pd = new_pd();
	int memory = memfd_create("dmabuf", MFD_ALLOW_SEALING), maker = open("/dev/udmabuf", O_RDWR), fd;
	struct ibv_mr *mr;

	CHECK(!ibv_reg_dmabuf_mr(pd, 0, page_size(), 0, memory, IBV_ACCESS_LOCAL_WRITE));
	NEED(errno != EOPNOTSUPP && errno != EPROTONOSUPPORT, "no dma-buf regions");
	NEED(maker >= 0, "needs /dev/udmabuf");
	OK(ftruncate(memory, page_size()));
	OK(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
	fd = ioctl(maker, UDMABUF_CREATE, &(struct udmabuf_create){ memory, 0, 0, page_size() });
	mr = OWN(ibv_reg_dmabuf_mr(pd, 0, page_size(), 0, fd, IBV_ACCESS_LOCAL_WRITE));
	CHECK(mr->pd == pd && mr->length == page_size());
}
