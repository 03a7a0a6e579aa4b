/* The memory of a stand-in GPU driver: two devices that hand a freed address out again at once.
 *
 * Device memory is inaccessible, and no system call marks its allocation or release, so no monitor
 * of host memory can cover for a GPU monitor. A call that would crash or hang a real driver aborts.
 */
#ifndef HEAP_H
#define HEAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { DEVICES = 2, GRANULE = 2 << 20 };

enum kind { DEVICE, PINNED, REGISTERED, MANAGED, POOLED, RESERVED, MAPPED, FOREIGN };
enum state { IDLE, RUNNING, SHUT_DOWN };
/* What CUDA does about a pointer attribute that its header does not list for the query. */
enum unlisted { REFUSED_IN_LISTS, IGNORED_IN_LISTS, REFUSED, ANSWERED };

/* What cuMemCreate and hipMemCreate make. Its address is its handle. */
struct physical {
    uint64_t id;
    size_t len;
    int device;
    bool is_rdma_capable;
};

struct dma_buf {
    int fd;
    uint64_t inode;
};

struct block {
    uintptr_t start;
    size_t len;
    uint64_t id;
    /* A mapping's physical memory, and the reservation that it lies in. */
    struct physical physical;
    uintptr_t reserved_start;
    size_t reserved_len;
    uint64_t reserved_id;
    /* The last dma-buf that was exported from it. */
    struct dma_buf dma_buf;
    enum kind kind;
    int device;
    bool synced;
    int callbacks;
    void (*on_free)(void *start, void *user_data);
    void *user_data;
};

_Noreturn void heap_misuse(const char *what);
/* Something that the GPU's other users would feel. With STANDIN_SHARED_NODE it is a misuse. */
void heap_disturb(const char *what);

/* Counts a call to the driver. */
enum state heap_enter(void);
void heap_start(void);
/* The error that a query about a pointer must give, or 0. */
int heap_fault(void);

/* Returns the start, or 0. */
uintptr_t heap_alloc(enum kind kind, int device, size_t len);
bool heap_register(uintptr_t start, size_t len);
bool heap_free(uintptr_t start);
/* Frees a device's memory and tells nobody. */
void heap_reset(int device);
/* The bytes that are not in use. Freed memory is in use for as long as its dma-buf is open. */
size_t heap_room(void);

struct physical *heap_create(size_t len, int device, bool is_rdma_capable);
/* A mapping takes a part of a reservation that has none, and can only be unmapped as a whole. */
bool heap_map(uintptr_t start, size_t len, const struct physical *physical);
bool heap_unmap(uintptr_t start, size_t len);

/* A copy that is not synchronous stays under way until somebody waits for the stream. */
extern _Atomic bool heap_is_copying;

/* A mapping is found before its reservation. */
bool heap_find(uintptr_t addr, struct block *block);
bool heap_set_synced(uintptr_t addr);
bool heap_set_on_free(uintptr_t addr, void (*on_free)(void *, void *), void *user_data);
/* A descriptor to stand for a dma-buf that begins at `start`, from which `start` can be read. */
int heap_export(uintptr_t start);

/* Set by the controls below. */
extern bool heap_names_pools, heap_lacks_dma_buf, heap_keeps_buffer_ids, heap_uses_hmm;
extern int heap_sync_fault;
extern enum unlisted heap_unlisted;

/* For the scenarios. No real driver has these. */
void standin_fail(int code);
void standin_shut_down(void);
void standin_name_pools(void);
void standin_lack_dma_buf(void);
void standin_keep_buffer_ids(void);
void standin_use_hmm(void);
void standin_treat_unlisted(enum unlisted how);
void standin_fail_sync(int code);
uintptr_t standin_foreign_alloc(size_t len);
uint64_t standin_calls(void);
bool standin_is_started(void);

#endif
