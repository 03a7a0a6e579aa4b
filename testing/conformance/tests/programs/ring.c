/* Discards pages through liburing. */
#include <liburing.h>
#include <sys/mman.h>

long discard(char *buffer, size_t len) {
    static struct io_uring ring;
    struct io_uring_cqe *done;
    if (!ring.sq.sqes && io_uring_queue_init(1, &ring, 0)) return -1;
    io_uring_prep_madvise(io_uring_get_sqe(&ring), buffer, (off_t)len, MADV_DONTNEED);
    if (io_uring_submit(&ring) != 1 || io_uring_wait_cqe(&ring, &done)) return -1;
    long result = done->res;
    io_uring_cqe_seen(&ring, done);
    return result;
}
