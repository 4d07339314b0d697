/* Writing straight into memory that the peer has mapped. */
#include "fixture/rsocket.h"

enum { SIZE = 200000, MARGIN = 64, OFFSET = 1 << 20 };

/* The near end learns of this many mappings. */
static struct stream stream_with_room_for(int mappings)
{
	struct stream stream = new_stream();

	set_option(stream.near, SOL_RDMA, RDMA_IOMAPSIZE, mappings);
	connect_stream(&stream);
	return stream;
}

/* Mappings travel ahead of the next bytes, and so do direct writes. */
static void synchronize(int from, int to)
{
	send_text(from, "!");
	expect_text(to, "!");
}

static bool is_zero(const char *bytes, size_t size)
{
	return !bytes[0] && !memcmp(bytes, bytes + 1, size - 1);
}

CASE(write_lands, "offset address")
{
	struct stream stream = stream_with_room_for(1);
	char *target = (char *)scratch(SIZE + 2 * MARGIN) + MARGIN, *source = scratch(SIZE);
	off_t base = variant("offset") ? OFFSET : (off_t)target;

	CHECK_EQ(riomap(stream.far, target, SIZE, PROT_WRITE, 0, variant("offset") ? OFFSET : -1), base);
	synchronize(stream.far, stream.near);
	make_bytes(source, SIZE, 1, 0);
	CHECK_EQ(riowrite(stream.near, source + 10, SIZE - 10, base + 10, 0), SIZE - 10);
	CHECK_EQ(riowrite(stream.near, source + 3, 7, base + 3, 0), 7);
	CHECK(!poll_rsocket(stream.far, POLLIN, QUIET_MS));
	synchronize(stream.near, stream.far);
	check_bytes(target + 3, SIZE - 3, 1, 3);
	CHECK(is_zero(target - MARGIN, MARGIN + 3) && is_zero(target + SIZE, MARGIN));
	OK(riounmap(stream.far, target, SIZE));
}

CASE(write_stops_where_mappings_end)
{
	struct stream stream = stream_with_room_for(2);
	char *target = scratch(100 + MARGIN), source[100];

	CHECK_EQ(riomap(stream.far, target, 100, PROT_WRITE, 0, OFFSET), OFFSET);
	synchronize(stream.far, stream.near);
	make_bytes(source, sizeof(source), 1, 0);
	CHECK((ssize_t)riowrite(stream.near, source, 1, OFFSET - 1, 0) <= 0);
	CHECK((ssize_t)riowrite(stream.near, source, 1, OFFSET + 100, 0) <= 0);
	CHECK_EQ(riowrite(stream.near, source, 100, OFFSET, 0), 100);
	synchronize(stream.near, stream.far);
	check_bytes(target, 100, 1, 0);
	CHECK(is_zero(target + 100, MARGIN));
	OK(riounmap(stream.far, target, 100));
}

CASE(write_spans_adjacent_mappings)
{
	struct stream stream = stream_with_room_for(2);
	char *low = scratch(100), *high = scratch(100), source[200];

	CHECK_EQ(riomap(stream.far, low, 100, PROT_WRITE, 0, OFFSET), OFFSET);
	CHECK_EQ(riomap(stream.far, high, 100, PROT_WRITE, 0, OFFSET + 100), OFFSET + 100);
	synchronize(stream.far, stream.near);
	make_bytes(source, sizeof(source), 1, 0);
	CHECK_EQ(riowrite(stream.near, source, 200, OFFSET, MSG_DONTWAIT), 200);
	synchronize(stream.near, stream.far);
	check_bytes(low, 100, 1, 0);
	check_bytes(high, 100, 1, 100);
	OK(riounmap(stream.far, low, 100));
	OK(riounmap(stream.far, high, 100));
}

CASE(closing_unmaps)
{
	struct stream stream = stream_with_room_for(1);

	CHECK_EQ(riomap(stream.far, scratch(8), 8, PROT_WRITE, 0, 0), 0);
	synchronize(stream.far, stream.near);
	close_rsocket_within(stream.far, NOTICE_MS);
}

CASE(unmapping_frees_the_slot)
{
	struct stream stream = stream_with_room_for(1);
	char *first = scratch(8), *second = scratch(8);

	FAILS_WITH(riomap(stream.far, first, 8, PROT_EXEC, 0, 0), -1, EINVAL);
	CHECK_EQ(riomap(stream.far, first, 8, PROT_WRITE, 0, 0), 0);
	synchronize(stream.far, stream.near);
	FAILS_WITH(riomap(stream.far, second, 8, PROT_WRITE, 0, 8), -1, ENOMEM);
	FAILS_WITH(riounmap(stream.far, first, 7), -1, EINVAL);
	OK(riounmap(stream.far, first, 8));
	FAILS_WITH(riounmap(stream.far, first, 8), -1, EINVAL);
	CHECK_EQ(riomap(stream.far, second, 8, PROT_WRITE, 0, 0), 0);
	synchronize(stream.far, stream.near);
	CHECK_EQ(riowrite(stream.near, "second", 7, 0, 0), 7);
	synchronize(stream.near, stream.far);
	CHECK_STR(second, "second");
	CHECK(is_zero(first, 8));
	OK(riounmap(stream.far, second, 8));
}
