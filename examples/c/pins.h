/*
 * A registrar in C with real pins and no NIC: io_uring's fixed buffers (Linux 5.13 or later).
 * Like a NIC, the kernel goes on reading the pages that were there when they were registered.
 *
 * The callbacks work on any thread. Transfers are for one thread at a time.
 */
#ifndef PINS_H
#define PINS_H

#include <errno.h>
#include <linux/io_uring.h>
#include <mrcache.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* Define it as nothing to compile this file into a library. */
#ifndef PINS_API
#define PINS_API static inline
#endif

enum { PINS_SLOTS = 1024 };

typedef struct {
    mrcache_registrar_t registrar;
    pid_t owner;
    int ring, file;
    struct io_uring_params layout;
    char *queues;
    size_t queues_size;
    struct io_uring_sqe *submission;
    /* A key points to its slot's flag. */
    char taken[PINS_SLOTS];
} pins_t;

static inline int pins_set_slot(pins_t *pins, const char *slot, void *addr, size_t len) {
    struct iovec buffer = {addr, len};
    struct io_uring_rsrc_update2 update;
    memset(&update, 0, sizeof update);
    update.offset = (unsigned)(slot - pins->taken);
    update.data = (uintptr_t)&buffer;
    update.nr = 1;
    long done = syscall(SYS_io_uring_register, pins->ring, IORING_REGISTER_BUFFERS_UPDATE, &update,
                        sizeof update);
    return done < 0 ? -errno : 0;
}

static inline int pins_reg(void *context, const mrcache_request_t *request, void **key) {
    pins_t *pins = (pins_t *)context;
    if (pins->owner != getpid()) return -EBADF; /* A forked child shares its parent's ring. */
    for (char *slot = pins->taken; slot < pins->taken + PINS_SLOTS; slot++) {
        if (__atomic_test_and_set(slot, __ATOMIC_ACQUIRE)) continue;
        int status = pins_set_slot(pins, slot, request->addr, request->len);
        if (status) __atomic_clear(slot, __ATOMIC_RELEASE);
        *key = slot;
        return status;
    }
    return -ENOSPC; /* The cache evicts and asks again. */
}

static inline int pins_dereg(void *context, void *key) {
    int status = pins_set_slot((pins_t *)context, (char *)key, NULL, 0);
    __atomic_clear((char *)key, __ATOMIC_RELEASE);
    return status;
}

/* The cache calls it. Call it yourself only if no cache was opened. */
PINS_API void pins_destroy(void *context) {
    pins_t *pins = (pins_t *)context;
    if (pins->queues) munmap(pins->queues, pins->queues_size);
    if (pins->submission) munmap(pins->submission, sizeof *pins->submission);
    if (pins->ring >= 0) close(pins->ring);
    if (pins->file >= 0) close(pins->file);
    free(pins);
}

static inline void *pins_map(pins_t *pins, size_t size, off_t offset) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, pins->ring, offset);
    return memory == MAP_FAILED ? NULL : memory;
}

static inline int pins_start(pins_t *pins) {
    static struct iovec empty_slots[PINS_SLOTS];
    pins->ring = (int)syscall(SYS_io_uring_setup, 1, &pins->layout);
    if (pins->ring < 0) return 0;
    /* One mapping has both queues, and the submission queue's index array comes last. */
    pins->queues_size = pins->layout.sq_off.array + sizeof(unsigned);
    pins->queues = (char *)pins_map(pins, pins->queues_size, IORING_OFF_SQ_RING);
    pins->submission =
        (struct io_uring_sqe *)pins_map(pins, sizeof *pins->submission, IORING_OFF_SQES);
    pins->file = (int)syscall(SYS_memfd_create, "pins", 0);
    return pins->queues && pins->submission && pins->file >= 0 &&
           !syscall(SYS_io_uring_register, pins->ring, IORING_REGISTER_BUFFERS, empty_slots,
                    PINS_SLOTS);
}

/* A ring for one cache, or NULL with `errno`. */
PINS_API pins_t *pins_open(void) {
    pins_t *pins = (pins_t *)calloc(1, sizeof *pins);
    if (!pins) return NULL;
    pins->registrar.struct_size = sizeof pins->registrar;
    pins->registrar.context = pins;
    pins->registrar.reg = pins_reg;
    pins->registrar.dereg = pins_dereg;
    pins->registrar.destroy = pins_destroy;
    pins->owner = getpid();
    pins->file = -1;
    if (pins_start(pins)) return pins;
    int cause = errno;
    pins_destroy(pins);
    errno = cause;
    return NULL;
}

PINS_API const mrcache_registrar_t *pins_registrar(pins_t *pins) { return &pins->registrar; }

/* Has the kernel read `len` bytes at `from` through the pin, and copies them `to`. 0 or -errno. */
PINS_API int pins_transfer(pins_t *pins, void *key, const void *from, size_t len, void *to) {
    struct io_uring_sqe *entry = pins->submission;
    memset(entry, 0, sizeof *entry);
    entry->opcode = IORING_OP_WRITE_FIXED;
    entry->fd = pins->file;
    entry->addr = (uintptr_t)from;
    entry->len = (unsigned)len;
    entry->buf_index = (unsigned short)((char *)key - pins->taken);
    __atomic_fetch_add((unsigned *)(pins->queues + pins->layout.sq_off.tail), 1, __ATOMIC_RELEASE);

    unsigned *head = (unsigned *)(pins->queues + pins->layout.cq_off.head);
    unsigned *tail = (unsigned *)(pins->queues + pins->layout.cq_off.tail);
    while (__atomic_load_n(tail, __ATOMIC_ACQUIRE) == *head) {
        long status = syscall(SYS_io_uring_enter, pins->ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0);
        if (status < 0 && errno != EINTR) return -errno;
    }
    struct io_uring_cqe *done = (struct io_uring_cqe *)(pins->queues + pins->layout.cq_off.cqes);
    int written = done[*head % pins->layout.cq_entries].res;
    __atomic_fetch_add(head, 1, __ATOMIC_RELEASE);
    if (written < 0) return written;
    return (size_t)written == len && pread(pins->file, to, len, 0) == written ? 0 : -EIO;
}

#endif
