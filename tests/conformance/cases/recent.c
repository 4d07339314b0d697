/* What rdma-core added after release 44. The structs are declared here, for older headers' sake. */
#include "fixture/newer.h"
#include "fixture/vendor.h"
#include "fixture/work.h"

enum { WITH_IOVA = 1, WITH_ADDRESS = 2, WITH_FD = 4 };

struct region_request {
	size_t length;
	int access;
	uint64_t given, iova;
	void *address;
	int fd;
	uint64_t fd_offset;
	void *dma_handle, *buffer;
};

CASE(register_extended)
{
	LOOK_UP(struct ibv_mr *, ibv_reg_mr_ex, "IBVERBS_1.15", struct ibv_pd *, void *);
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct region_request attr = { 100, full_access(), WITH_ADDRESS, .address = b->buffer + 50 };
	struct ibv_mr *mr = OWN_OR_SKIP(ibv_reg_mr_ex(b->pd, &attr));
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 50, 100);

	CHECK(mr->pd == b->pd && mr->addr == attr.address && mr->length == 100);
	wr->wr.rdma.rkey = mr->rkey;
	transfer(a, wr, NULL);
	attr.given = WITH_IOVA;
	FAILS_WITH(ibv_reg_mr_ex(b->pd, &attr), NULL, EINVAL);
	attr.given = WITH_ADDRESS | WITH_FD;
	FAILS_WITH(ibv_reg_mr_ex(b->pd, &attr), NULL, EINVAL);
}

CASE(allocated_buffer)
{
	LOOK_UP(uint8_t *, ibv_alloc_buf, "IBVERBS_1.17", struct ibv_pd *, size_t, void **);
	LOOK_UP(struct ibv_mr *, ibv_reg_buf_mr, "IBVERBS_1.17", struct ibv_pd *, void *, void *,
		size_t, int);
	LOOK_UP(void, ibv_free_buf, "IBVERBS_1.17", void *);
	LOOK_UP(int, ibv_export_buf_dmabuf_fd, "IBVERBS_1.18", void *);
	struct end *a = connected_pair((struct shape){}), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_RDMA_WRITE, 0, 0, 8192);
	void *handle;
	uint8_t *bytes = ibv_alloc_buf(b->pd, 16384, &handle);
	struct ibv_mr *mr;

	CHECK(bytes && (uintptr_t)bytes % page_size() == 0);
	memset(bytes, 0, 16384);
	FAILS_WITH(ibv_export_buf_dmabuf_fd(handle), -1, ENODATA);
	FAILS_WITH(ibv_reg_buf_mr(b->pd, handle, bytes + 1, 16384, 0), NULL, EINVAL);
	FAILS_WITH(ibv_reg_buf_mr(b->pd, handle, bytes - 1, 1, 0), NULL, EINVAL);
	FAILS_WITH(ibv_reg_buf_mr(a->pd, handle, bytes, 1, 0), NULL, EINVAL);
	mr = OWN(ibv_reg_buf_mr(b->pd, handle, bytes + 8192, 8192, full_access()));
	aim(wr, (uintptr_t)mr->addr, mr->rkey);
	post(a, wr);
	expect_done(a, wr, IBV_WC_SUCCESS);
	EVENTUALLY(!memcmp(bytes + 8192, a->buffer, 8192));
	release(mr);
	ibv_free_buf(handle);
}

CASE(dma_handle)
{
	LOOK_UP(void *, ibv_alloc_dmah, "IBVERBS_1.15", struct ibv_context *, void *);
	LOOK_UP(int, ibv_dealloc_dmah, "IBVERBS_1.15", void *);
	void *handle = ibv_alloc_dmah(context(), scratch(16));

	/* libmlx5 wants a hint for the processor. */
	NEED(handle || !(is_absent(errno) || (errno == EINVAL && is_mlx5())), "ibv_alloc_dmah: EOPNOTSUPP");
	CHECK(handle);
	OK(ibv_dealloc_dmah(handle));
}

CASE(export_device_memory)
{
	LOOK_UP(int, ibv_dm_export_dmabuf_fd, "IBVERBS_1.16", struct ibv_dm *);
	int fd = ibv_dm_export_dmabuf_fd(new_device_memory(page_size()));

	NEED(fd >= 0 || errno != EOPNOTSUPP, "ibv_dm_export_dmabuf_fd: EOPNOTSUPP");
	OK(close(fd));
}

CASE(port_speed)
{
	LOOK_UP(int, ibv_query_port_speed, "IBVERBS_1.16", struct ibv_context *, uint32_t, uint64_t *);
	uint64_t speed = 0;

	OK_OR_SKIP(ibv_query_port_speed(context(), options.port, &speed));
	CHECK(speed);
}

CASE(completion_counter_limits)
{
	LOOK_UP(int, _ibv_query_comp_cntr_caps, "IBVERBS_1.18", struct ibv_context *, void *, size_t);
	uint64_t caps[3] = { 1, 1, 0xee };
	int error = _ibv_query_comp_cntr_caps(context(), caps, 16);

	CHECK_EQ(caps[2], 0xee);
	CHECK(!error || (is_absent(error) && !caps[0] && !caps[1]));
}

CASE(completion_counter)
{
	LOOK_UP(void *, ibv_create_comp_cntr, "IBVERBS_1.18", struct ibv_context *, void *);
	LOOK_UP(int, ibv_destroy_comp_cntr, "IBVERBS_1.18", void *);
	LOOK_UP(int, ibv_set_comp_cntr, "IBVERBS_1.18", void *, uint64_t);
	LOOK_UP(int, ibv_inc_comp_cntr, "IBVERBS_1.18", void *, uint64_t);
	LOOK_UP(int, ibv_read_comp_cntr, "IBVERBS_1.18", void *, uint64_t *);
	LOOK_UP(int, ibv_set_err_comp_cntr, "IBVERBS_1.18", void *, uint64_t);
	LOOK_UP(int, ibv_inc_err_comp_cntr, "IBVERBS_1.18", void *, uint64_t);
	LOOK_UP(int, ibv_read_err_comp_cntr, "IBVERBS_1.18", void *, uint64_t *);
	LOOK_UP(int, ibv_qp_attach_comp_cntr, "IBVERBS_1.18", struct ibv_qp *, void *, void *);
	void *counter = ibv_create_comp_cntr(context(), scratch(12));
	uint32_t count_sends[] = { 0, 1 };
	uint64_t good, bad;

	NEED(counter || !is_absent(errno), "ibv_create_comp_cntr: EOPNOTSUPP");
	CHECK(counter);
	defer(ibv_destroy_comp_cntr, counter, "ibv_create_comp_cntr");
	OK(ibv_set_comp_cntr(counter, 40) ?: ibv_inc_comp_cntr(counter, 2));
	OK(ibv_set_err_comp_cntr(counter, 5) ?: ibv_inc_err_comp_cntr(counter, 2));
	EVENTUALLY(!ibv_read_comp_cntr(counter, &good) && good == 42);
	EVENTUALLY(!ibv_read_err_comp_cntr(counter, &bad) && bad == 7);
	OK(ibv_qp_attach_comp_cntr(new_end((struct shape){})->qp, counter, count_sends));
}

/* ibv_wr_flush calls the slot after wr_atomic_write. */
CASE(flush, "ex")
{
	enum { WITH_FLUSH = 1 << 11, ACCESS_GLOBAL = 1 << 8, GLOBAL = 1, RANGE = 0, WC_FLUSH = 8 };
	struct end *a = new_pair((struct shape){ .send_ops = WITH_FLUSH }), *b = a->peer;
	void (*flush)(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);
	uint32_t rkey = region(b, 0, 100, IBV_ACCESS_LOCAL_WRITE | ACCESS_GLOBAL)->rkey;
	struct ibv_wc wc;

	b->attr.qp_access_flags |= ACCESS_GLOBAL;
	connect_pair(a);
	memcpy(&flush, (char *)&a->qp_ex->wr_atomic_write + sizeof(flush), sizeof(flush));
	ibv_wr_start(a->qp_ex);
	a->qp_ex->wr_flags = IBV_SEND_SIGNALED;
	flush(a->qp_ex, rkey, (uintptr_t)b->buffer, 100, GLOBAL, RANGE);
	OK(ibv_wr_complete(a->qp_ex));
	wc = await_completion(a->send_cq);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.opcode, WC_FLUSH);
}
