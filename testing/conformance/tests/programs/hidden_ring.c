/* Rings of io_uring that were made before the cache opened, and that nothing in /proc lists. */
#define _GNU_SOURCE
#include "check.h"
#include "probe.h"
#include <linux/io_uring.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static char *map(void) { return mmap(NULL, PROBE_LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static sem_t has_ring, may_submit;
static char *doomed;

/* Submits the ring's one entry, and waits for it. It enters the kernel only if it has to. */
static void submit(long ring, char *rings, struct io_uring_params *made) {
    unsigned count = __atomic_add_fetch((unsigned *)(rings + made->sq_off.tail), 1, __ATOMIC_SEQ_CST);
    for (; *(volatile unsigned *)(rings + made->cq_off.tail) != count; usleep(1000))
        if (!(made->flags & IORING_SETUP_SQPOLL) || *(volatile unsigned *)(rings + made->sq_off.flags) & IORING_SQ_NEED_WAKEUP)
            CHECK(syscall(SYS_io_uring_enter, ring, 1, 0, IORING_ENTER_SQ_WAKEUP | IORING_ENTER_REGISTERED_RING, 0, 0) >= 0);
}

/* Makes a ring that has neither a descriptor nor a mapping, and later discards through it. */
static void *use_hidden_ring(void *flags) {
    enum { NO_MMAP = 1 << 14, REGISTERED_FD_ONLY = 1 << 15, USER_ADDRESS = 32 };
    char *rings = map();
    struct io_uring_sqe *entry = (void *)map();
    struct io_uring_params made = {.flags = NO_MMAP | REGISTERED_FD_ONLY | (long)flags, .sq_thread_idle = 20000};
    memcpy((char *)&made.sq_off + USER_ADDRESS, &entry, sizeof entry);
    memcpy((char *)&made.cq_off + USER_ADDRESS, &rings, sizeof rings);
    long ring = syscall(SYS_io_uring_setup, 1, &made);
    CHECK(ring >= 0);
    /* An empty entry sets a polling thread going. */
    if (flags) submit(ring, rings, &made);
    CHECK(!sem_post(&has_ring) && !sem_wait(&may_submit));
    *entry = (struct io_uring_sqe){.opcode = IORING_OP_MADVISE, .addr = (long)doomed, .len = PROBE_LEN, .fadvise_advice = MADV_DONTNEED};
    submit(ring, rings, &made);
    return NULL;
}

static void check_hidden_ring(long flags) {
    pthread_t thread;
    CHECK(!sem_init(&has_ring, 0, 0) && !sem_init(&may_submit, 0, 0));
    CHECK(!pthread_create(&thread, NULL, use_hidden_ring, (void *)flags) && !sem_wait(&has_ring));
    CHECK(probe_is_cached(doomed = map()));
    CHECK(!sem_post(&may_submit) && !pthread_join(thread, NULL));
    CHECK(doomed[0] == 0 && probe_is_cached(doomed));
}

static void another_threads_hidden_ring_is_found(void) { check_hidden_ring(0); }
static void so_is_one_that_the_kernel_polls(void) { check_hidden_ring(IORING_SETUP_SQPOLL); }

CASES(CASE(another_threads_hidden_ring_is_found), CASE(so_is_one_that_the_kernel_polls))
