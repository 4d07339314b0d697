// What the library itself costs per call, on any device. Run it under callgrind and read the
// inclusive instruction count of each measure_* function; each makes ROUNDS calls.
//
//   overhead DEVICE GID_INDEX
//
// The script of the same name beside this file does that on rxe, for rdma-core and for us.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(x) ((x) ? (void)0 : (fprintf(stderr, "%s failed: %m\n", #x), exit(1)))
#define MEASURE __attribute__((noinline, noclone)) static void
enum { ROUNDS = 1000 };

static struct ibv_context *context;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_cq_ex *cq_ex;
static struct ibv_qp_ex *qp_ex;
static struct ibv_sge sge;

MEASURE measure_open_once(const char *name) {
    struct ibv_device **device = ibv_get_device_list(NULL);
    CHECK(device);
    while (*device && strcmp(ibv_get_device_name(*device), name)) device++;
    CHECK(*device && (context = ibv_open_device(*device)));
}

MEASURE measure_poll_empty(void) {
    struct ibv_wc wc;
    for (int i = 0; i < ROUNDS; i++) CHECK(ibv_poll_cq(cq, 1, &wc) == 0);
}

MEASURE measure_post_recv(void) {
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    for (int i = 0; i < ROUNDS; i++) CHECK(!ibv_post_recv(qp, &wr, &bad));
}

MEASURE measure_post_send(void) {
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    for (int i = 0; i < ROUNDS; i++) CHECK(!ibv_post_send(qp, &wr, &bad));
}

MEASURE measure_poll_one(void) {
    struct ibv_wc wc;
    for (int i = 0; i < ROUNDS; i++) CHECK(ibv_poll_cq(cq, 1, &wc) == 1 && !wc.status);
}

MEASURE measure_wr_send(void) {
    for (int i = 0; i < ROUNDS; i++) {
        ibv_wr_start(qp_ex);
        ibv_wr_send(qp_ex);
        ibv_wr_set_sge(qp_ex, sge.lkey, sge.addr, sge.length);
        CHECK(!ibv_wr_complete(qp_ex));
    }
}

MEASURE measure_start_poll_empty(void) {
    struct ibv_poll_cq_attr attr = {};
    for (int i = 0; i < ROUNDS; i++) CHECK(ibv_start_poll(cq_ex, &attr) == ENOENT);
}

MEASURE measure_start_poll_one(void) {
    struct ibv_poll_cq_attr attr = {};
    for (int i = 0; i < ROUNDS; i++) {
        CHECK(!ibv_start_poll(cq_ex, &attr) && !cq_ex->status && ibv_wc_read_byte_len(cq_ex) == sge.length);
        ibv_end_poll(cq_ex);
    }
}

static void connect_to_itself(int gid_index) {
    struct ibv_port_attr port;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = gid_index, .hop_limit = 1}}};
    CHECK(!ibv_query_port(context, 1, &port) && !ibv_query_gid(context, 1, gid_index, &attr.ah_attr.grh.dgid));
    attr.ah_attr.dlid = port.lid;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
        IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
        IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(int argc, char **argv) {
    static char memory[8];
    CHECK(argc == 3);
    measure_open_once(argv[1]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr && (cq = ibv_create_cq(context, 2 * ROUNDS, NULL, NULL, 0)));
    CHECK(qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .cap = {ROUNDS, ROUNDS, 1, 1}, .qp_type = IBV_QPT_RC}));
    sge = (struct ibv_sge){(uintptr_t)memory, sizeof memory, mr->lkey};

    connect_to_itself(atoi(argv[2]));
    measure_poll_empty();
    measure_post_recv();
    measure_post_send();
    CHECK(!system("sleep 3"));
    measure_poll_one();

    CHECK(cq_ex = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){
        .cqe = 2 * ROUNDS, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN}));
    cq = ibv_cq_ex_to_cq(cq_ex);
    CHECK(qp = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .send_cq = cq, .recv_cq = cq, .cap = {ROUNDS, ROUNDS, 1, 1}, .qp_type = IBV_QPT_RC, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND}));
    CHECK(qp_ex = ibv_qp_to_qp_ex(qp));
    connect_to_itself(atoi(argv[2]));
    measure_start_poll_empty();
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    for (int i = 0; i < ROUNDS; i++) CHECK(!ibv_post_recv(qp, &wr, &bad));
    measure_wr_send();
    CHECK(!system("sleep 3"));
    measure_start_poll_one();
}
