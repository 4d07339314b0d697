/* Functions that need no device. */
#include "fixture/newer.h"
#include "fixture/own.h"
#include "fixture/random.h"

#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

/* The values are those of enum ibv_rate, whose last members older headers lack. */
CASE(rates, "classic xdr")
{
	static const struct { int rate, multiple, mbps; } rates[] = {
		{ 2, 1, 2500 },	     { 3, 4, 10000 },	  { 4, 12, 30000 },    { 5, 2, 5000 },
		{ 6, 8, 20000 },     { 7, 16, 40000 },	  { 8, 24, 60000 },    { 9, 32, 80000 },
		{ 10, 48, 120000 },  { 11, -1, 14062 },	  { 12, -1, 56250 },   { 13, -1, 112500 },
		{ 14, -1, 168750 },  { 15, -1, 25781 },	  { 16, -1, 103125 },  { 17, -1, 206250 },
		{ 18, -1, 309375 },  { 19, 11, 28125 },	  { 20, 20, 53125 },   { 21, 160, 425000 },
		{ 22, 240, 637500 }, { 23, 320, 850000 }, { 24, 480, 1275000 },
	};

	for (size_t i = 0; i < COUNT(rates); i++) {
		if ((rates[i].rate > 22) != variant("xdr"))
			continue;
		doing("rate %d", rates[i].rate);
		CHECK_EQ(ibv_rate_to_mult(rates[i].rate), rates[i].multiple);
		CHECK_EQ(ibv_rate_to_mbps(rates[i].rate), rates[i].mbps);
		CHECK_EQ(mbps_to_ibv_rate(rates[i].mbps), rates[i].rate);
		CHECK_EQ(mult_to_ibv_rate(rates[i].multiple), rates[i].multiple < 0 ? 0 : rates[i].rate);
	}
	CHECK(ibv_rate_to_mult(IBV_RATE_MAX) == -1 && ibv_rate_to_mbps(99) == -1);
	CHECK(mult_to_ibv_rate(3) == IBV_RATE_MAX && mbps_to_ibv_rate(1) == IBV_RATE_MAX);
}

/* Every value from first to last has a name of its own, and those outside have none. */
#define CHECK_NAMES(function, first, last)                                              \
	do {                                                                            \
		for (int i = first; i <= last; i++) {                                   \
			CHECK(strcmp(function(i), "unknown"));                          \
			for (int j = first; j < i; j++)                                 \
				CHECK(strcmp(function(i), function(j)));                \
		}                                                                       \
		CHECK_STR(function(first - 1), "unknown");                              \
		CHECK_STR(function(1000), "unknown");                                   \
	} while (0)

/* People search their logs for these. */
CASE(names)
{
	CHECK_NAMES(ibv_wc_status_str, IBV_WC_SUCCESS, IBV_WC_TM_RNDV_INCOMPLETE);
	CHECK_NAMES(ibv_event_type_str, IBV_EVENT_CQ_ERR, IBV_EVENT_WQ_FATAL);
	CHECK_NAMES(ibv_port_state_str, IBV_PORT_NOP, IBV_PORT_ACTIVE_DEFER);
	CHECK_NAMES(ibv_node_type_str, IBV_NODE_CA, IBV_NODE_UNSPECIFIED);
	CHECK_STR(ibv_wc_status_str(IBV_WC_WR_FLUSH_ERR), "Work Request Flushed Error");
	CHECK_STR(ibv_wc_status_str(IBV_WC_RETRY_EXC_ERR), "transport retry counter exceeded");
	CHECK_STR(ibv_wc_status_str(IBV_WC_REM_ACCESS_ERR), "remote access error");
	CHECK_STR(ibv_event_type_str(IBV_EVENT_DEVICE_FATAL), "local catastrophic error");
	CHECK_STR(ibv_event_type_str(IBV_EVENT_GID_CHANGE), "GID table change");
	CHECK_STR(ibv_port_state_str(IBV_PORT_ACTIVE), "active");
	CHECK_STR(ibv_node_type_str(IBV_NODE_RNIC), "iWARP NIC");
}

CASE(opcode_names)
{
	LOOK_UP_PRIVATE(const char *, ibv_wr_opcode_str, int);

	CHECK_NAMES(ibv_wr_opcode_str, IBV_WR_RDMA_WRITE, IBV_WR_DRIVER1);
	CHECK_STR(ibv_wr_opcode_str(IBV_WR_SEND_WITH_IMM), "send-with-imm");
}

CASE(sysfs_path, "default moved")
{
	LOOK_UP(const char *, ibv_get_sysfs_path, "IBVERBS_1.0", void);

	OK(variant("moved") ? setenv("SYSFS_PATH", "/elsewhere/sys//", 1) : unsetenv("SYSFS_PATH"));
	CHECK_STR(ibv_get_sysfs_path(), variant("moved") ? "/elsewhere/sys" : "/sys");
}

/* The newline makes room for the terminator, and a text that does not fit is an error. */
CASE(read_sysfs_file)
{
	LOOK_UP(int, ibv_read_sysfs_file, "IBVERBS_1.0", const char *, const char *, char *, size_t);
	char text[8] = "???????";

	CHECK_EQ(ibv_read_sysfs_file("/proc/sys/kernel", "ostype", text, 5), -1);
	CHECK_EQ(text[5], '?');
	CHECK_EQ(ibv_read_sysfs_file("/proc/sys/kernel", "ostype", text, 6), 5);
	CHECK_STR(text, "Linux");
	FAILS_WITH(ibv_read_sysfs_file("/proc/sys/kernel", "absent", text, 8), -1, ENOENT);
}

#define SAME(field) CHECK_EQ(user.field, kernel.field)

static void check_path(struct ibv_ah_attr user, struct ib_uverbs_ah_attr kernel)
{
	CHECK_SAME(user.grh.dgid, kernel.grh.dgid);
	SAME(grh.flow_label); SAME(grh.sgid_index); SAME(grh.hop_limit); SAME(grh.traffic_class);
	SAME(dlid); SAME(sl); SAME(src_path_bits); SAME(static_rate); SAME(is_global); SAME(port_num);
}

/* librdmacm converts the kernel's answers with these. */
CASE(copy_qp_attributes)
{
	LOOK_UP(void, ibv_copy_qp_attr_from_kern, "IBVERBS_1.0", void *, void *);
	LOOK_UP(void, ibv_copy_ah_attr_from_kern, "IBVERBS_1.1", void *, void *);
	struct ib_uverbs_qp_attr kernel;
	struct ibv_qp_attr user = {};

	fill_randomly(&kernel, sizeof(kernel));
	ibv_copy_qp_attr_from_kern(&user, &kernel);
	CHECK_EQ(user.qp_state, 0);	/* the caller's own choice */
	SAME(cur_qp_state); SAME(path_mtu); SAME(path_mig_state); SAME(qkey); SAME(rq_psn);
	SAME(sq_psn); SAME(dest_qp_num); SAME(qp_access_flags); SAME(pkey_index); SAME(alt_pkey_index);
	SAME(en_sqd_async_notify); SAME(sq_draining); SAME(max_rd_atomic); SAME(max_dest_rd_atomic);
	SAME(min_rnr_timer); SAME(port_num); SAME(timeout); SAME(retry_cnt); SAME(rnr_retry);
	SAME(alt_port_num); SAME(alt_timeout);
	CHECK(!memcmp(&user.cap, &kernel.max_send_wr, sizeof(user.cap)));
	check_path(user.ah_attr, kernel.ah_attr);
	check_path(user.alt_ah_attr, kernel.alt_ah_attr);
	ibv_copy_ah_attr_from_kern(&user.ah_attr, &kernel.alt_ah_attr);
	check_path(user.ah_attr, kernel.alt_ah_attr);
}

CASE(copy_path_record, "from to")
{
	LOOK_UP(void, ibv_copy_path_rec_from_kern, "IBVERBS_1.0", void *, void *);
	LOOK_UP(void, ibv_copy_path_rec_to_kern, "IBVERBS_1.0", void *, void *);
	struct ib_user_path_rec kernel;
	struct ibv_sa_path_rec user;

	fill_randomly(&kernel, sizeof(kernel));
	fill_randomly(&user, sizeof(user));
	kernel.mtu &= 0xff;
	if (variant("from"))
		ibv_copy_path_rec_from_kern(&user, &kernel);
	else
		ibv_copy_path_rec_to_kern(&kernel, &user);
	CHECK_SAME(user.dgid, kernel.dgid);
	CHECK_SAME(user.sgid, kernel.sgid);
	CHECK((uint32_t)user.raw_traffic == kernel.raw_traffic);
	CHECK((uint32_t)user.reversible == kernel.reversible);
	SAME(dlid); SAME(slid); SAME(flow_label); SAME(hop_limit); SAME(traffic_class); SAME(numb_path);
	SAME(pkey); SAME(sl); SAME(mtu_selector); SAME(mtu); SAME(rate_selector); SAME(rate);
	SAME(packet_life_time_selector); SAME(packet_life_time); SAME(preference);
}
