/* The calls of verbs.rs. Both are inline functions of the header, so nothing is linked. */
#include <infiniband/verbs.h>

/* Returns 0 or an errno value. */
int mrcache_window_verbs_post(struct ibv_qp *qp, uint64_t id, uint64_t into, uint32_t len,
                              uint32_t lkey, uint64_t from, uint32_t rkey) {
    struct ibv_sge sge = {.addr = into, .length = len, .lkey = lkey};
    struct ibv_send_wr *bad, request = {
        .wr_id = id,
        .sg_list = &sge,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {.remote_addr = from, .rkey = rkey},
    };
    return ibv_post_send(qp, &request, &bad);
}

/* Returns 1 with a completion, 0 without, or a negative number. */
int mrcache_window_verbs_poll(struct ibv_qp *qp, uint64_t *id, uint32_t *status) {
    struct ibv_wc completion;
    int count = ibv_poll_cq(qp->send_cq, 1, &completion);
    if (count == 1) {
        *id = completion.wr_id;
        *status = completion.status;
    }
    return count;
}
