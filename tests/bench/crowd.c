// The latency of one busy RC QP on shm0, among idle QPs and regions: half a round trip of 8 bytes.
// Then the time to set up and tear down a region and a QP that is connected to itself.
//
//   crowd IDLE_QPS IDLE_REGIONS ROUNDS
//
// Each of the two processes has that many. The idle QPs share the busy one's PD and CQ, and each
// has carried a message in both directions.
#define _GNU_SOURCE
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shm0.h"

enum { WARM_UP = 10000 };

static int peer;
static struct ibv_sge incoming, outgoing;

// Gives the peer a number and returns the peer's, which also makes each wait for the other.
static uint32_t swap(uint32_t mine) {
    uint32_t theirs;
    CHECK(write(peer, &mine, sizeof mine) == sizeof mine);
    CHECK(read(peer, &theirs, sizeof theirs) == sizeof theirs);
    return theirs;
}

static struct ibv_sge new_region(void) {
    void *memory = calloc(1, 8);
    CHECK(memory);
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, 8, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr);
    return (struct ibv_sge){(uintptr_t)memory, 8, mr->lkey};
}

static void post_recv(struct ibv_qp *qp) {
    struct ibv_recv_wr wr = {.sg_list = &incoming, .num_sge = 1}, *bad;
    CHECK(!ibv_post_recv(qp, &wr, &bad));
}

static void post_send(struct ibv_qp *qp) {
    struct ibv_send_wr wr = {.sg_list = &outgoing, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

static struct ibv_qp *new_connection(void) {
    struct ibv_qp *qp = new_qp();
    post_recv(qp);
    post_recv(qp);
    connect_qp(qp, swap(qp->qp_num));
    swap(0);
    return qp;
}

// Polls until that many sends and receives have completed.
static void await(long sends, long receives) {
    static long sent, received;
    while (sent < sends || received < receives) {
        struct ibv_wc wc;
        int count = ibv_poll_cq(cq, 1, &wc);
        if (!count) continue;
        CHECK(count == 1 && wc.status == IBV_WC_SUCCESS);
        ++*(wc.opcode == IBV_WC_RECV ? &received : &sent);
    }
    sent -= sends;
    received -= receives;
}

static void ping_pong(struct ibv_qp *qp, int serves, long rounds) {
    while (rounds--) {
        if (serves) await(0, 1);
        post_send(qp);
        post_recv(qp);
        await(1, !serves);
    }
}

static void add_crowd(int serves, long qps, long regions) {
    while (regions--) new_region();
    while (qps--) ping_pong(new_connection(), serves, 1);
}

static double set_up_and_tear_down(long rounds) {
    double start = now();
    for (long round = 0; round < rounds; round++) {
        struct ibv_mr *mr = ibv_reg_mr(pd, &peer, sizeof peer, IBV_ACCESS_LOCAL_WRITE);
        struct ibv_qp *qp = new_qp();
        connect_qp(qp, qp->qp_num);
        CHECK(mr && !ibv_destroy_qp(qp) && !ibv_dereg_mr(mr));
    }
    return (now() - start) / rounds;
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    long qps = atol(argv[1]), regions = atol(argv[2]), rounds = atol(argv[3]);
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    cpu_set_t allowed = allowed_cpus();
    pid_t child = fork();
    CHECK(child >= 0);
    int serves = !child;
    if (serves) CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    peer = sockets[serves];
    close(sockets[!serves]);
    pin(&allowed, serves);

    // The busy QP and its regions lie in the middle, where no search from either end is lucky.
    open_shm0();
    incoming = outgoing = new_region();
    add_crowd(serves, qps / 2, regions / 2);
    incoming = new_region();
    outgoing = new_region();
    struct ibv_qp *busy = new_connection();
    add_crowd(serves, qps - qps / 2, regions - regions / 2);

    ping_pong(busy, serves, WARM_UP);
    double start = now();
    ping_pong(busy, serves, rounds);
    if (!serves) printf("latency_ns %.1f\n", (now() - start) / rounds / 2 * 1e9);
    if (!serves) printf("control_ns %.1f\n", set_up_and_tear_down(rounds / 100 + 1) * 1e9);
    swap(0);
    CHECK(serves || waitpid(child, NULL, 0) == child);
}
