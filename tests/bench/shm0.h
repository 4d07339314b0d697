// One context of shm0, and RC QPs on it. It needs _GNU_SOURCE.
#pragma once
#include <infiniband/verbs.h>
#include <string.h>

#include "timing.h"

enum { DEPTH = 4 };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static uint16_t lid;

static inline void open_shm0_with(int entries) {
    struct ibv_device **device = ibv_get_device_list(NULL);
    CHECK(device);
    while (*device && strcmp(ibv_get_device_name(*device), "shm0")) device++;
    CHECK(*device);
    struct ibv_context *context = ibv_open_device(*device);
    struct ibv_port_attr port;
    CHECK(context && !ibv_query_port(context, 1, &port));
    CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, entries, NULL, NULL, 0)));
    lid = port.lid;
}

static inline void open_shm0(void) { open_shm0_with(64); }

// In INIT, with every request signalled.
static inline struct ibv_qp *new_qp(void) {
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq,
        .cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1});
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
    CHECK(qp && !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    return qp;
}

static inline void connect_qp_to(struct ibv_qp *qp, uint16_t dlid, uint32_t peer) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
        .timeout = 18, .retry_cnt = 7, .rnr_retry = 7, .min_rnr_timer = 1, .ah_attr = {.dlid = dlid, .port_num = 1}};
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
        IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
        IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline void connect_qp(struct ibv_qp *qp, uint32_t peer) { connect_qp_to(qp, lid, peer); }
