// Each of so many hosts, a process each, connects to every other and exchanges a checked message with it.
// Prints the processor time that a host takes, on average: to join the fabric with its PD, CQ and region,
// and for each of its connections.
//
//   all_to_all HOSTS
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shm0.h"

enum { MOST = 64, WORDS = 64 };

static struct {
    pthread_barrier_t barrier;
    uint16_t lids[MOST];
    uint64_t guids[MOST];
    uint32_t qps[MOST][MOST];
    double join[MOST], connect[MOST];
} *shared;

static struct { uint32_t in[WORDS], out[WORDS]; } buffers[MOST];

static double processor_time(void) {
    struct timespec t;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static uint32_t word(int from, int to, int at) { return (from * MOST + to) * WORDS + at + 1; }

static void host(int me, int hosts) {
    char name[16];
    struct ibv_qp *qps[MOST];
    snprintf(name, sizeof name, "node%d", me);
    CHECK(!setenv("IBVRS_HOST", name, 1));

    double start = processor_time();
    open_shm0_with(2 * MOST);
    struct ibv_mr *mr = ibv_reg_mr(pd, buffers, sizeof buffers, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr);
    shared->lids[me] = lid;
    shared->guids[me] = ibv_get_device_guid(pd->context->device);
    shared->join[me] = processor_time() - start;

    start = processor_time();
    for (int peer = 0; peer < hosts; peer++) {
        if (peer == me) continue;
        struct ibv_sge sge = {(uintptr_t)buffers[peer].in, sizeof buffers->in, mr->lkey};
        struct ibv_recv_wr wr = {.wr_id = peer, .sg_list = &sge, .num_sge = 1}, *bad;
        shared->qps[me][peer] = (qps[peer] = new_qp())->qp_num;
        CHECK(!ibv_post_recv(qps[peer], &wr, &bad));
    }
    pthread_barrier_wait(&shared->barrier);
    for (int peer = 0; peer < hosts; peer++)
        if (peer != me) connect_qp_to(qps[peer], shared->lids[peer], shared->qps[peer][me]);
    shared->connect[me] = processor_time() - start;
    pthread_barrier_wait(&shared->barrier);

    for (int peer = 0; peer < hosts; peer++) {
        if (peer == me) continue;
        CHECK(shared->lids[peer] != lid && shared->guids[peer] != shared->guids[me]);
        for (int at = 0; at < WORDS; at++) buffers[peer].out[at] = word(me, peer, at);
        struct ibv_sge sge = {(uintptr_t)buffers[peer].out, sizeof buffers->out, mr->lkey};
        struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
        CHECK(!ibv_post_send(qps[peer], &wr, &bad));
    }
    for (int left = 2 * (hosts - 1); left;) {
        struct ibv_wc wc;
        if (!ibv_poll_cq(cq, 1, &wc)) {
            usleep(1000);
            continue;
        }
        left--;
        CHECK(wc.status == IBV_WC_SUCCESS && (wc.opcode == IBV_WC_SEND || wc.slid == shared->lids[wc.wr_id]));
    }
    for (int peer = 0; peer < hosts; peer++)
        for (int at = 0; peer != me && at < WORDS; at++) CHECK(buffers[peer].in[at] == word(peer, me, at));
    pthread_barrier_wait(&shared->barrier);
}

int main(int argc, char **argv) {
    int hosts = argc == 2 ? atoi(argv[1]) : 0, status;
    CHECK(hosts >= 2 && hosts <= MOST);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attr;
    CHECK(shared != MAP_FAILED && !pthread_barrierattr_init(&attr));
    CHECK(!pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED));
    CHECK(!pthread_barrier_init(&shared->barrier, &attr, hosts));
    for (int me = 0; me < hosts; me++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child) continue;
        CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
        host(me, hosts);
        return 0;
    }
    double join = 0, connect = 0;
    for (int me = 0; me < hosts; me++) CHECK(wait(&status) > 0 && !status);
    for (int me = 0; me < hosts; me++) join += shared->join[me] / hosts, connect += shared->connect[me] / hosts;
    printf("join_ns %.0f\nconnection_ns %.0f\n", join * 1e9, connect / (hosts - 1) * 1e9);
    printf("set_up_ns %.0f\nmessages %d\n", (join + connect) * 1e9, hosts * (hosts - 1));
}
