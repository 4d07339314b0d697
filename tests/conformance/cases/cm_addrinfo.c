/* Names to addresses, and events that the program writes itself. Every name is numeric. */
#include "fixture/cm.h"
#include "fixture/newer.h"

#include <netdb.h>

enum { FLAG_SA = 0x10, FLAG_DNS = 0x20 };

static int free_info(void *info)
{
	rdma_freeaddrinfo(info);
	return 0;
}

static struct rdma_addrinfo *look_up(const char *node, const char *service,
				     struct rdma_addrinfo hints)
{
	struct rdma_addrinfo *info;

	hints.ai_flags |= RAI_NUMERICHOST;
	OK(rdma_getaddrinfo(node, service, &hints, &info));
	defer(free_info, info, "rdma_getaddrinfo");
	return info;
}

static void check_destination(const struct rdma_addrinfo *info, const struct sockaddr *address)
{
	CHECK_EQ(info->ai_family, address->sa_family);
	CHECK_EQ(info->ai_dst_len, size_of(address));
	CHECK_ADDRESS(info->ai_dst_addr, address);
}

CASE(active, "ipv4 ipv6")
{
	struct sockaddr *address = own_address();
	struct rdma_addrinfo *info = look_up(host_of(address), "7471", (struct rdma_addrinfo){});

	check_destination(info, with_port(address, 7471));
	CHECK(info->ai_qp_type == IBV_QPT_RC && info->ai_port_space == RDMA_PS_TCP);
	CHECK(!(info->ai_flags & RAI_PASSIVE));
	info = look_up(host_of(address), NULL, (struct rdma_addrinfo){
		.ai_port_space = RDMA_PS_UDP, .ai_src_addr = address, .ai_src_len = size_of(address),
	});
	check_destination(info, address);
	CHECK(info->ai_qp_type == IBV_QPT_UD && info->ai_port_space == RDMA_PS_UDP);
	CHECK(info->ai_src_addr != address && info->ai_src_len == size_of(address));
	CHECK_ADDRESS(info->ai_src_addr, address);
}

CASE(passive, "ipv4 ipv6")
{
	sa_family_t family = own_address()->sa_family;
	struct rdma_addrinfo *info = look_up(NULL, "7471", (struct rdma_addrinfo){
		.ai_flags = RAI_PASSIVE, .ai_family = family, .ai_qp_type = IBV_QPT_UD,
	});

	CHECK(info->ai_flags & RAI_PASSIVE && !info->ai_dst_addr && !info->ai_dst_len);
	CHECK_EQ(info->ai_port_space, RDMA_PS_UDP);
	CHECK_EQ(info->ai_src_len, size_of(wildcard(family)));
	CHECK_ADDRESS(info->ai_src_addr, with_port(wildcard(family), 7471));
}

CASE(hints_alone)
{
	struct sockaddr *address = with_port(own_address(), 7471);
	struct rdma_addrinfo *info = look_up(NULL, NULL, (struct rdma_addrinfo){
		.ai_family = address->sa_family, .ai_port_space = RDMA_PS_TCP,
		.ai_dst_addr = address, .ai_dst_len = size_of(address),
	});

	check_destination(info, address);
	CHECK(info->ai_dst_addr != address && info->ai_port_space == RDMA_PS_TCP);
}

CASE(infiniband, "gid")
{
	struct sockaddr *address = own_address();
	struct rdma_addrinfo *info = look_up(host_of(address), "7471", (struct rdma_addrinfo){
		.ai_flags = RAI_FAMILY, .ai_family = AF_IB, .ai_port_space = RDMA_PS_TCP,
	});
	struct sockaddr_ib *found = (struct sockaddr_ib *)info->ai_dst_addr;

	check_destination(info, with_port(address, 7471));
	CHECK_EQ(be64toh(found->sib_sid), RDMA_IB_IP_PS_TCP | 7471);
	CHECK(found->sib_sid_mask == UINT64_MAX && found->sib_pkey == 0xffff);
}

CASE(failures)
{
	struct rdma_addrinfo numeric = { .ai_flags = RAI_NUMERICHOST }, *info;

	own_address();
	FAILS_WITH(rdma_getaddrinfo(NULL, NULL, NULL, &info), -1, EINVAL);
	CHECK_EQ(rdma_getaddrinfo("no number", NULL, &numeric, &info), EAI_NONAME);
	rdma_freeaddrinfo(NULL);
}

/* Returns false if the kernel has no command for it. */
static bool write_event(struct rdma_cm_id *id, int status, uint64_t argument)
{
	LOOK_UP(int, rdma_write_cm_event, "RDMACM_1.4", struct rdma_cm_id *,
		enum rdma_cm_event_type, int, uint64_t);

	FAILS_WITH(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), -1, EINVAL);
	if (!rdma_write_cm_event(id, CM_EVENT_USER, status, argument))
		return true;
	CHECK(errno == EINVAL && is_kernel_device());
	return false;
}

static void need_written_events(void)
{
	own_address();
	NEED(write_event(new_id(), 0, 0), "the kernel takes no events from programs");
}

CASE(written_events_keep_their_order)
{
	struct rdma_cm_id *id;
	uint64_t argument;

	need_written_events();
	id = new_id();
	for (int i = 0; i < 3; i++)
		CHECK(write_event(id, -i, 0xfedcba9876543210 + i));
	for (int i = 0; i < 3; i++) {
		memcpy(&argument, &await_status(id, CM_EVENT_USER, -i)->param, sizeof(argument));
		CHECK_EQ(argument, 0xfedcba9876543210 + i);
	}
	expect_silence(id->channel);
}

CASE(resolved_by_event, "channel synchronous")
{
	LOOK_UP(int, rdma_resolve_addrinfo, "RDMACM_1.4", struct rdma_cm_id *, const char *,
		const char *, const struct rdma_addrinfo *);
	LOOK_UP(int, rdma_query_addrinfo, "RDMACM_1.4", struct rdma_cm_id *, struct rdma_addrinfo **);
	struct rdma_addrinfo hints = { .ai_flags = RAI_NUMERICHOST | FLAG_DNS }, *info;
	struct sockaddr *address = own_address();
	struct rdma_cm_id *id;

	need_written_events();
	id = variant("channel") ? new_id() : new_id_on(NULL);
	FAILS_WITH(rdma_resolve_addrinfo(id, NULL, "7471",
					 &(struct rdma_addrinfo){ .ai_flags = FLAG_SA | FLAG_DNS }),
		   -1, ENOTSUP);
	for (int round = 0; round < 2; round++) {
		FAILS_WITH(rdma_query_addrinfo(id, &info), -1, ENOENT);
		OK(rdma_resolve_addrinfo(id, host_of(address), "7471", &hints));
		FAILS_WITH(rdma_resolve_addrinfo(id, host_of(address), "7471", &hints), -1, EBUSY);
		CHECK_STR(rdma_event_str(variant("channel") ?
						 await(id, CM_EVENT_ADDRINFO_RESOLVED)->event :
						 id->event->event),
			  "RDMA_CM_EVENT_ADDRINFO_RESOLVED");
		OK(rdma_query_addrinfo(id, &info));
		check_destination(info, with_port(address, 7471));
		rdma_freeaddrinfo(info);
	}
	/* An answer that nobody collects goes with the id. */
	OK(rdma_resolve_addrinfo(id, host_of(address), "7471", &hints));
}
