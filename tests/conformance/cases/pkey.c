/* P_Key tables. */
#include "fixture/fakehca.h"

CASE(query_and_find)
{
	int length = dut()->port.pkey_tbl_len;
	__be16 pkey;

	if (length) {
		OK(ibv_query_pkey(context(), options.port, 0, &pkey));
		CHECK(be16toh(pkey) & 0x7fff);
		CHECK_EQ(ibv_get_pkey_index(context(), options.port, pkey), 0);
	}
	CHECK_EQ(ibv_query_pkey(context(), options.port, length, &pkey), -1);
	CHECK_EQ(ibv_query_pkey(context(), options.port, -1, &pkey), -1);
	CHECK_EQ(ibv_query_pkey(context(), dut()->attr.phys_port_cnt + 1, 0, &pkey), -1);
}

/* The C call compares all 16 bits, and looks past holes. */
CASE(holes_and_membership)
{
	static const uint16_t table[] = { 0xffff, 0x0001, 0x8001, 0x0002, 0, 0x8003, 0x7fff, 0 };

	need_fakehca();
	for (size_t i = 0; i < COUNT(table); i++) {
		__be16 pkey;

		OK(ibv_query_pkey(context(), 2, i, &pkey));
		CHECK_EQ(be16toh(pkey), table[i]);
		if (pkey)
			CHECK_EQ(ibv_get_pkey_index(context(), 2, pkey), i);
	}
	CHECK_EQ(ibv_get_pkey_index(context(), 2, htobe16(0x8002)), -1);
	CHECK_EQ(ibv_get_pkey_index(context(), 2, htobe16(0x0003)), -1);
}

CASE(changes_show)
{
	need_fakehca();
	fakehca_afterwards("pkey 2 7 0");
	CHECK_EQ(ibv_get_pkey_index(context(), 2, htobe16(0x8123)), -1);
	fakehca("pkey 2 7 8123");
	CHECK_EQ(ibv_get_pkey_index(context(), 2, htobe16(0x8123)), 7);
	CHECK_EQ(ibv_get_pkey_index(context(), 1, htobe16(0x8123)), -1);
}
