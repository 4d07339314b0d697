/* GID tables, by ioctl and from sysfs. */
#include "fixture/fakehca.h"
#include "fixture/network.h"
#include "fixture/newer.h"

#define WAYS "ioctl noioctl"

static void check_entry(const struct ibv_gid_entry *entry, const struct ibv_port_attr *port)
{
	LOOK_UP_PRIVATE(int, ibv_query_gid_type, struct ibv_context *, uint8_t, unsigned int, int *);
	int old_type;

	OK(ibv_query_gid_type(context(), entry->port_num, entry->gid_index, &old_type));
	CHECK_EQ(old_type, entry->gid_type == IBV_GID_TYPE_ROCE_V2);
	if (port->link_layer == IBV_LINK_LAYER_INFINIBAND)
		CHECK(entry->gid_type == IBV_GID_TYPE_IB && !entry->ndev_ifindex);
	else if (port->link_layer == IBV_LINK_LAYER_ETHERNET && !is_iwarp())
		CHECK(entry->gid_type != IBV_GID_TYPE_IB && entry->ndev_ifindex);
}

/* Three ways to read the table give one answer. The first 32 slots of a port stand for all. */
CASE(queries_agree, WAYS)
{
	struct ibv_gid_entry *table = scratch(1024 * sizeof(*table)), entry;
	ssize_t count = ibv_query_gid_table(context(), table, 1024, 0), listed = 0;

	CHECK(count > 0);
	for (uint32_t number = 1; number <= dut()->attr.phys_port_cnt; number++) {
		struct ibv_port_attr port;

		OK(ibv_query_port(context(), number, &port));
		for (int i = 0; i < port.gid_tbl_len && i < 32; i++) {
			int error = ibv_query_gid_ex(context(), number, i, &entry, 0);
			union ibv_gid gid;

			doing("port %u, index %d", number, i);
			OK(ibv_query_gid(context(), number, i, &gid));
			if (error == ENODATA) {
				CHECK(!gid.global.interface_id);
				continue;
			}
			OK(error);
			CHECK(entry.port_num == number && entry.gid_index == (uint32_t)i);
			CHECK_SAME(gid, entry.gid);
			CHECK_SAME(table[listed], entry);
			check_entry(&table[listed++], &port);
		}
		while (listed < count && table[listed].port_num == number && table[listed].gid_index >= 32)
			listed++;
	}
	CHECK_EQ(listed, count);
}

CASE(out_of_range, WAYS)
{
	int ports = dut()->attr.phys_port_cnt, length = dut()->port.gid_tbl_len;
	struct ibv_gid_entry entry;

	CHECK_EQ(ibv_query_gid(context(), options.port, length, &entry.gid), -1);
	CHECK_EQ(ibv_query_gid(context(), options.port, -1, &entry.gid), -1);
	CHECK_EQ(ibv_query_gid(context(), ports + 1, 0, &entry.gid), -1);
	CHECK_EQ(ibv_query_gid_ex(context(), options.port, length, &entry, 0), EINVAL);
	CHECK_EQ(ibv_query_gid_ex(context(), ports + 1, 0, &entry, 0), EINVAL);
	CHECK(ibv_query_gid_ex(context(), options.port, 0, &entry, 1) > 0);
	CHECK(ibv_query_gid_table(context(), &entry, 1, 1) < 0);
}

CASE(holes, WAYS)
{
	static const uint32_t filled[] = { 0, 2, 5 };
	struct ibv_gid_entry table[17], entry;
	ssize_t count;

	need_fakehca();
	memset(table, 0xee, sizeof(table));
	CHECK_EQ(ibv_query_gid_table(context(), table, 2, 0), -EINVAL);
	CHECK_EQ(table[2].port_num, 0xeeeeeeee);
	CHECK_EQ(ibv_query_gid_ex(context(), 1, 1, &entry, 0), ENODATA);
	/* A prefix without a GUID is how InfiniBand adapters show an empty slot. */
	count = ibv_query_gid_table(context(), table, 16, 0);
	for (ssize_t i = 0, real = 0; i < count || real < 6; i++) {
		CHECK(i < count);
		if (!table[i].gid.global.interface_id)
			continue;
		CHECK(table[i].port_num == 1 + real / 3 && table[i].gid_index == filled[real % 3]);
		CHECK_EQ(table[i].gid.raw[15], 0x10 * filled[real % 3] + table[i].port_num);
		real++;
	}
}

CASE(changes_show, WAYS)
{
	union ibv_gid gid, added = gid_from("fe80::1234");
	struct ibv_gid_entry entry;

	need_fakehca();
	fakehca_afterwards("gid 2 3 ::");
	CHECK_EQ(ibv_query_gid_ex(context(), 2, 3, &entry, 0), ENODATA);
	fakehca("gid 2 3 fe80::1234");
	OK(ibv_query_gid(context(), 2, 3, &gid));
	CHECK_SAME(gid, added);
	CHECK_EQ(ibv_query_gid_ex(context(), 1, 3, &entry, 0), ENODATA);
}
