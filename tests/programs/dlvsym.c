// Comes by libibverbs as NCCL does: it opens `libibverbs.so`, and asks for each function at a fixed
// version. It then writes a message over a QP that is connected to itself, and prints the device
// and what arrived.
//
//   dlvsym MESSAGE
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

#include "rc_masks.h"

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

// The functions that NCCL cannot do without, and those that it uses if they are there.
#define FUNCTIONS(F)                                                                              \
    F(get_device_list, 1.1) F(free_device_list, 1.1) F(get_device_name, 1.1) F(open_device, 1.1)  \
    F(close_device, 1.1) F(get_async_event, 1.1) F(ack_async_event, 1.1) F(query_device, 1.1)     \
    F(query_port, 1.1) F(query_gid, 1.1) F(query_qp, 1.1) F(alloc_pd, 1.1) F(dealloc_pd, 1.1)     \
    F(reg_mr, 1.1) F(dereg_mr, 1.1) F(create_cq, 1.1) F(destroy_cq, 1.1) F(create_qp, 1.1)        \
    F(modify_qp, 1.1) F(destroy_qp, 1.1) F(fork_init, 1.1) F(event_type_str, 1.1)                 \
    F(reg_mr_iova2, 1.8) F(reg_dmabuf_mr, 1.12) F(query_ece, 1.10) F(set_ece, 1.10)

#define DECLARE(name, version) typeof(ibv_##name) *name;
static struct { FUNCTIONS(DECLARE) } verbs;

static void load(void) {
    void *library = dlopen("libibverbs.so", RTLD_NOW);
    if (!library)
        errx(1, "%s", dlerror());
#define LOAD(name, version)                                                \
    if (!(verbs.name = dlvsym(library, "ibv_" #name, "IBVERBS_" #version))) \
        errx(1, "%s", dlerror());
    FUNCTIONS(LOAD)
}

static void connect_to_itself(struct ibv_qp *qp) {
    struct ibv_port_attr port = {};
    MUST(verbs.query_port(qp->context, 1, (struct _compat_ibv_port_attr *)&port) == 0);
    struct ibv_qp_attr to = {
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .ah_attr = {.dlid = port.lid, .port_num = 1},
        .path_mtu = port.active_mtu,
        .dest_qp_num = qp->qp_num,
        .timeout = 14,
    };
    for (to.qp_state = IBV_QPS_INIT; to.qp_state <= IBV_QPS_RTS; to.qp_state++)
        MUST(verbs.modify_qp(qp, &to, IBV_QP_STATE | rc_masks[to.qp_state]) == 0);
}

static void write_over(struct ibv_qp *qp, struct ibv_mr *from, struct ibv_mr *to) {
    struct ibv_sge data = {(uintptr_t)from->addr, from->length, from->lkey};
    struct ibv_send_wr *refused, request = {
        .sg_list = &data,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)to->addr, to->rkey},
    };
    MUST(ibv_post_send(qp, &request, &refused) == 0);
    struct ibv_wc done;
    int count;
    while ((count = ibv_poll_cq(qp->send_cq, 1, &done)) == 0) {}
    MUST(count == 1 && done.status == IBV_WC_SUCCESS);
}

int main(int argc, char **argv) {
    if (argc != 2)
        errx(2, "usage: dlvsym MESSAGE");
    load();
    MUST(verbs.fork_init() == 0);
    struct ibv_device **devices;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    MUST((devices = verbs.get_device_list(NULL)) && devices[0]);
    MUST(context = verbs.open_device(devices[0]));
    MUST((pd = verbs.alloc_pd(context)) && (cq = verbs.create_cq(context, 1, NULL, NULL, 0)));

    static char target[256];
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    struct ibv_mr *from = verbs.reg_mr(pd, argv[1], strlen(argv[1]), 0);
    struct ibv_mr *to = verbs.reg_mr_iova2(pd, target, sizeof target - 1, (uintptr_t)target, access);
    struct ibv_qp *qp = verbs.create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 1, .max_send_sge = 1},
        .qp_type = IBV_QPT_RC,
    });
    MUST(from && to && qp);
    connect_to_itself(qp);
    write_over(qp, from, to);
    printf("%s: %s\n", verbs.get_device_name(devices[0]), target);

    MUST(verbs.destroy_qp(qp) == 0 && verbs.destroy_cq(cq) == 0);
    MUST(verbs.dereg_mr(from) == 0 && verbs.dereg_mr(to) == 0);
    MUST(verbs.dealloc_pd(pd) == 0 && verbs.close_device(context) == 0);
    verbs.free_device_list(devices);
}
