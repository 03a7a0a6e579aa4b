/* From a protection domain to cached sends of malloc'd buffers.
 *
 *     cc verbs_send.c $(pkg-config --cflags --libs mrcache libibverbs) -o verbs_send
 *     ./verbs_send [DEVICE]
 *
 * One queue pair, connected to itself, stands for both ends. Only `post_send`, `complete`
 * and a few lines of `main` concern the cache. */

#include <infiniband/verbs.h>
#include <inttypes.h>
#include <malloc.h>
#include <mrcache.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIZE = 256 << 10, PORT = 1 };

static void need(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "verbs_send: %s\n", what);
        exit(1);
    }
}

static void check(int code) { need(code == MRCACHE_OK, mrcache_last_error()); }

static void post_send(mrcache_t *cache, struct ibv_qp *qp, const void *buffer, uint32_t len) {
    mrcache_handle_t *handle;
    check(mrcache_acquire(cache, buffer, len, 0, &handle)); /* A send only reads. */
    struct ibv_mr *mr = mrcache_key(handle);
    struct ibv_sge sge = {(uintptr_t)buffer, len, mr->lkey};
    struct ibv_send_wr *bad, wr = {.wr_id = (uintptr_t)handle, .sg_list = &sge, .num_sge = 1,
                                   .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    need(!ibv_post_send(qp, &wr, &bad), "cannot post a send");
}

/* A buffer that lasts as long as the connection needs no cache. */
static void post_receive(struct ibv_qp *qp, struct ibv_mr *inbox) {
    struct ibv_sge sge = {(uintptr_t)inbox->addr, inbox->length, inbox->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = 0, .sg_list = &sge, .num_sge = 1};
    need(!ibv_post_recv(qp, &wr, &bad), "cannot post a receive");
}

static void complete(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc))) {}
    need(count == 1, "cannot poll");
    mrcache_release((mrcache_handle_t *)(uintptr_t)wc.wr_id); /* Null does nothing. */
    need(wc.status == IBV_WC_SUCCESS, ibv_wc_status_str(wc.status));
}

static struct ibv_context *open_device(const char *name) {
    struct ibv_device **devices = ibv_get_device_list(NULL), **device = devices;
    need(devices && *devices, "there is no RDMA device");
    while (*device && name && strcmp(name, ibv_get_device_name(*device))) device++;
    need(*device != NULL, "no RDMA device has that name");
    struct ibv_context *context = ibv_open_device(*device);
    need(context != NULL, "cannot open the device");
    ibv_free_device_list(devices);
    return context;
}

static struct ibv_qp *connect_to_itself(struct ibv_pd *pd, struct ibv_cq *cq) {
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0},
                                    .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_port_attr port;
    need(qp && !ibv_query_port(pd->context, PORT, &port), "cannot create a queue pair");

    struct ibv_qp_attr attr = {.port_num = PORT, .path_mtu = port.active_mtu,
                               .dest_qp_num = qp->qp_num, .timeout = 18, .retry_cnt = 7,
                               .ah_attr = {.dlid = port.lid, .port_num = PORT}};
    /* On Ethernet the last GID is usually an IP address of the port's, with RoCE v2. */
    for (int i = 0; port.link_layer == IBV_LINK_LAYER_ETHERNET && i < port.gid_tbl_len; i++) {
        union ibv_gid gid;
        if (ibv_query_gid(pd->context, PORT, i, &gid) || !gid.global.interface_id) break;
        attr.ah_attr.grh = (struct ibv_global_route){.dgid = gid, .sgid_index = i, .hop_limit = 1};
        attr.ah_attr.is_global = 1;
    }
    const int steps[][2] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                          IBV_QP_MAX_QP_RD_ATOMIC},
    };
    for (int i = 0; i < 3; i++) {
        attr.qp_state = steps[i][0];
        need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[i][1]), "cannot connect");
    }
    return qp;
}

int main(int argc, char **argv) {
    static char received[SIZE];
    struct ibv_context *context = open_device(argc > 1 ? argv[1] : NULL);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 2, NULL, NULL, 0);
    need(pd && cq, "cannot allocate a domain and a completion queue");
    struct ibv_qp *qp = connect_to_itself(pd, cq);
    struct ibv_mr *inbox = ibv_reg_mr(pd, received, SIZE, IBV_ACCESS_LOCAL_WRITE);
    need(inbox != NULL, "cannot register the inbox");

    mrcache_t *cache;
    check(mrcache_verbs_open(pd, NULL, &cache));

    /* For the demonstration: every `free` below unmaps, and the address is likely to come back. */
    mallopt(M_MMAP_THRESHOLD, SIZE / 2);
    mallopt(M_TOP_PAD, 0);
    int messages = 0;
    for (int round = 0; round < 2; round++) {
        char *buffer = malloc(SIZE);
        need(buffer != NULL, "out of memory");
        for (int i = 0; i < 3; i++) {
            memset(buffer, ++messages, SIZE);
            post_receive(qp, inbox);
            post_send(cache, qp, buffer, SIZE);
            complete(cq);
            complete(cq);
            need(!memcmp(received, buffer, SIZE), "the wrong bytes arrived");
        }
        free(buffer); /* The cache notices. */
    }

    mrcache_counters_t counters = {.struct_size = sizeof counters};
    check(mrcache_counters(cache, &counters));
    printf("%d messages arrived intact: %" PRIu64 " registrations, %" PRIu64 " hits\n", messages,
           counters.misses, counters.hits);

    mrcache_close(cache); /* Before the domain is freed. */
    need(!ibv_dereg_mr(inbox) && !ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) &&
             !ibv_dealloc_pd(pd) && !ibv_close_device(context),
         "cannot clean up");
    return 0;
}
