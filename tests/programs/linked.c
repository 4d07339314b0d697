// Uses both libraries as any program would: connects to itself at an address, sends a message, and
// prints the device that it arrived on, and the message.
//
//   linked ADDRESS MESSAGE
#include <arpa/inet.h>
#include <err.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <string.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static const char *address;
static char *message;

static struct rdma_cm_id *endpoint(int flags, unsigned port) {
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *found;
    MUST(rdma_getaddrinfo(address, service, &hints, &found) == 0);
    struct ibv_qp_init_attr qp = {
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .sq_sig_all = 1,
    };
    struct rdma_cm_id *id;
    MUST(rdma_create_ep(&id, found, NULL, &qp) == 0);
    rdma_freeaddrinfo(found);
    return id;
}

static void *send_to(void *listener) {
    struct rdma_cm_id *id = endpoint(0, ntohs(rdma_get_src_port(listener)));
    struct ibv_mr *region = rdma_reg_msgs(id, message, strlen(message));
    MUST(region && rdma_connect(id, NULL) == 0);
    MUST(rdma_post_send(id, NULL, message, strlen(message), region, 0) == 0);
    struct ibv_wc sent;
    MUST(rdma_get_send_comp(id, &sent) == 1 && sent.status == IBV_WC_SUCCESS);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: linked ADDRESS MESSAGE");
    address = argv[1], message = argv[2];

    struct rdma_cm_id *listener = endpoint(RAI_PASSIVE, 0), *id;
    pthread_t sender;
    MUST(rdma_listen(listener, 1) == 0 && pthread_create(&sender, NULL, send_to, listener) == 0);
    MUST(rdma_get_request(listener, &id) == 0);

    static char buffer[256];
    struct ibv_mr *region = rdma_reg_msgs(id, buffer, sizeof buffer);
    MUST(region && rdma_post_recv(id, NULL, buffer, sizeof buffer, region) == 0);
    MUST(rdma_accept(id, NULL) == 0);
    struct ibv_wc received;
    MUST(rdma_get_recv_comp(id, &received) == 1 && received.status == IBV_WC_SUCCESS);
    MUST(pthread_join(sender, NULL) == 0);
    printf("%s: %.*s\n", ibv_get_device_name(id->verbs->device), (int)received.byte_len, buffer);
}
