// What a buffer costs that is registered for one transfer: ibv_reg_mr and ibv_dereg_mr together.
//
//   register SIZE ROUNDS
//
// Between the two, and outside the time, a QP that is connected to itself writes the whole buffer.
// The buffers take turns, as those of a program without a registration cache would.
#define _GNU_SOURCE
#include <string.h>

#include "shm0.h"

enum { BUFFERS = 16, ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static void *new_buffer(size_t size) {
    void *buffer = malloc(size);
    CHECK(buffer);
    return memset(buffer, 1, size);
}

static void write_all(struct ibv_qp *qp, struct ibv_mr *from, struct ibv_mr *to) {
    struct ibv_sge sge = {(uintptr_t)from->addr, from->length, from->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
        .wr.rdma = {(uintptr_t)to->addr, to->rkey}};
    struct ibv_wc wc;
    int count;
    CHECK(!ibv_post_send(qp, &wr, &bad));
    while (!(count = ibv_poll_cq(cq, 1, &wc))) {}
    CHECK(count == 1 && wc.status == IBV_WC_SUCCESS);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    size_t size = atol(argv[1]);
    long rounds = atol(argv[2]);
    void *buffers[BUFFERS];
    for (int i = 0; i < BUFFERS; i++) buffers[i] = new_buffer(size);

    open_shm0();
    struct ibv_qp *qp = new_qp();
    connect_qp(qp, qp->qp_num);
    struct ibv_mr *source = ibv_reg_mr(pd, new_buffer(size), size, 0);
    CHECK(source);

    double spent = 0;
    for (long round = 0; round < rounds; round++) {
        double start = now();
        struct ibv_mr *mr = ibv_reg_mr(pd, buffers[round % BUFFERS], size, ACCESS);
        spent += now() - start;
        CHECK(mr);
        write_all(qp, source, mr);
        start = now();
        CHECK(!ibv_dereg_mr(mr));
        spent += now() - start;
    }
    // getrusage would count the process that started this one too.
    FILE *status = fopen("/proc/self/status", "r");
    long peak = 0;
    for (char line[256]; !peak && fgets(line, sizeof line, status);) sscanf(line, "VmHWM: %ld", &peak);
    printf("latency_ns %.1f\npeak_KiB %ld\n", spent / rounds * 1e9, peak);
}
