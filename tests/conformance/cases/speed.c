/*
 * Sends of 8 bytes from the port to itself, in one thread. These run only with --speed, and judge
 * no time: they report it.
 */
#include "fixture/work.h"

#include <time.h>

enum { WINDOW = 64, MEASURE_MS = 1000 };

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec * 1e-9;
}

static void collect(struct ibv_cq *cq, int count)
{
	struct ibv_wc wc[WINDOW];

	while (count) {
		int found = ibv_poll_cq(cq, count, wc);

		CHECK(found >= 0);
		for (count -= found; found--;)
			CHECK_EQ(wc[found].status, IBV_WC_SUCCESS);
	}
}

/* The seconds that a message takes from its post to its receive, when `window` are posted together. */
static double time_per_message(int window)
{
	struct end *a = connected_pair((struct shape){ .depth = WINDOW }), *b = a->peer;
	struct ibv_send_wr *wr = request(a, IBV_WR_SEND, 0, 0, 8), *bad;
	struct ibv_recv_wr *recv = receive_for(wr, b, 0), *bad_receive;
	double total = 0, messages = 0;

	wr->send_flags |= IBV_SEND_INLINE;
	for (int64_t end = now_ms() + MEASURE_MS; now_ms() < end; messages += window) {
		for (int i = 0; i < window; i++)
			OK(ibv_post_recv(b->qp, recv, &bad_receive));
		total -= seconds();
		for (int i = 0; i < window; i++)
			OK(ibv_post_send(a->qp, wr, &bad));
		collect(b->recv_cq, window);
		total += seconds();
		collect(a->send_cq, window);
	}
	accept_contents(b);
	return total / messages;
}

CASE(latency, "rc ud")
{
	remark("%.2f us", time_per_message(1) * 1e6);
}

CASE(message_rate, "rc ud")
{
	remark("%.3f million/s", 1e-6 / time_per_message(WINDOW));
}
