/*
 * A verbs program with two connected RC QPs on shm0, for `ibvrs ps` and `ibvrs fault` to work on.
 * It prints the QPs' numbers, and then answers each line of its input with one.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <endian.h>
#include <errno.h>
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "rc_masks.h"

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cqs[2];
static struct ibv_qp *qps[2];
static struct ibv_ah_attr path = { .port_num = 1 };
static char buffer[4096];

static struct ibv_context *open_shm0(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *opened = NULL;

	errno = ENODEV;
	for (int at = 0; list && list[at]; at++)
		if (!strcmp(ibv_get_device_name(list[at]), "shm0"))
			opened = ibv_open_device(list[at]);
	return opened;
}

static void connect_to(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer, .ah_attr = path, .timeout = 8, .retry_cnt = 1,
	};

	for (attr.qp_state = IBV_QPS_RESET; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | rc_masks[attr.qp_state]));
}

static void connect_both(void)
{
	connect_to(qps[0], qps[1]->qp_num);
	connect_to(qps[1], qps[0]->qp_num);
}

static void set_up(void)
{
	struct ibv_port_attr port;

	assert((context = open_shm0()) && (pd = ibv_alloc_pd(context)) && !ibv_query_port(context, 1, &port));
	path.dlid = port.lid;
	path.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	assert(!ibv_query_gid(context, 1, 0, &path.grh.dgid));
	assert((mr = ibv_reg_mr(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)));
	for (int end = 0; end < 2; end++) {
		struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 8, 8, 1, 1 }, .sq_sig_all = 1 };

		assert((init.send_cq = init.recv_cq = cqs[end] = ibv_create_cq(context, 16, NULL, NULL, 0)));
		assert((qps[end] = ibv_create_qp(pd, &init)));
	}
	connect_both();
}

static void print_completion(int end)
{
	struct ibv_wc wc;

	while (!ibv_poll_cq(cqs[end], 1, &wc))
		usleep(100);
	puts(ibv_wc_status_str(wc.status));
}

/* Moves 100 bytes of `value` from the start of the buffer to its middle. */
static void transfer(int end, enum ibv_wr_opcode opcode, int value)
{
	struct ibv_sge sge = { (uintptr_t)buffer, 100, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = opcode, .sg_list = &sge, .num_sge = 1,
		.wr.rdma = { (uintptr_t)buffer + 2048, mr->rkey },
	};
	int error;

	memset(buffer, value, 100);
	if ((error = ibv_post_send(qps[end], &wr, &bad)))
		puts(strerrorname_np(error));
	else
		print_completion(end);
}

static void post_receive(int end)
{
	struct ibv_sge sge = { (uintptr_t)buffer + 2048, 1000, mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	puts(ibv_post_recv(qps[end], &wr, &bad) ? "refused" : "ok");
}

static void print_event(int wait_ms)
{
	struct ibv_async_event event;

	if (!poll(&(struct pollfd){ context->async_fd, POLLIN }, 1, wait_ms)) {
		puts("none");
		return;
	}
	assert(!ibv_get_async_event(context, &event));
	printf("%s", ibv_event_type_str(event.event_type));
	if (event.event_type == IBV_EVENT_QP_FATAL)
		printf(" of %u", event.element.qp->qp_num);
	else if (event.event_type != IBV_EVENT_DEVICE_FATAL)
		printf(" of %d", event.element.port_num);
	puts("");
	ibv_ack_async_event(&event);
}

static int tear_down(void)
{
	int error = 0;

	for (int end = 0; end < 2; end++)
		error = error ?: ibv_destroy_qp(qps[end]) ?: ibv_destroy_cq(cqs[end]);
	return error ?: ibv_dereg_mr(mr) ?: ibv_dealloc_pd(pd) ?: ibv_close_device(context);
}

static void obey(const char *verb, int number, int value)
{
	struct ibv_port_attr port;
	struct ibv_qp_attr attr;
	union ibv_gid gid;
	char text[INET6_ADDRSTRLEN];
	__be16 pkey;
	int error;

	if (!strcmp(verb, "write"))
		transfer(number, IBV_WR_RDMA_WRITE, value);
	else if (!strcmp(verb, "send"))
		transfer(number, IBV_WR_SEND, value);
	else if (!strcmp(verb, "receive"))
		post_receive(number);
	else if (!strcmp(verb, "poll"))
		print_completion(number);
	else if (!strcmp(verb, "landed"))
		printf("%d\n", buffer[2048]);
	else if (!strcmp(verb, "event"))
		print_event(10000);
	else if (!strcmp(verb, "quiet"))
		print_event(50);
	else if (!strcmp(verb, "port"))
		puts((error = ibv_query_port(context, 1, &port)) ? strerrorname_np(error) : ibv_port_state_str(port.state));
	else if (!strcmp(verb, "gid"))
		puts(ibv_query_gid(context, 1, number, &gid) ? "refused" : inet_ntop(AF_INET6, &gid, text, sizeof(text)));
	else if (!strcmp(verb, "pkey"))
		printf("%#x\n", ibv_query_pkey(context, 1, number, &pkey) ? -1 : be16toh(pkey));
	else if (!strcmp(verb, "failed"))
		puts(!ibv_query_qp(qps[number], &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){}) && attr.qp_state == IBV_QPS_ERR ? "yes" : "no");
	else if (!strcmp(verb, "reconnect"))
		connect_both(), puts("ok");
	else if (!strcmp(verb, "allocate"))
		puts(ibv_alloc_pd(context) ? "ok" : strerrorname_np(errno));
	else if (!strcmp(verb, "open"))
		puts(open_shm0() ? "ok" : strerrorname_np(errno));
	else if (!strcmp(verb, "destroy"))
		puts(ibv_destroy_qp(qps[number]) ? "refused" : "ok");
	else if (!strcmp(verb, "close"))
		puts((error = tear_down()) ? strerrorname_np(error) : "ok");
	else
		assert(!"a known verb");
}

int main(void)
{
	char line[64], verb[16];
	int number = 0, value = 0;

	alarm(120);
	setlinebuf(stdout);
	set_up();
	printf("%u %u\n", qps[0]->qp_num, qps[1]->qp_num);
	while (fgets(line, sizeof(line), stdin) && sscanf(line, "%15s %d %d", verb, &number, &value) > 0)
		obey(verb, number, value);
}
