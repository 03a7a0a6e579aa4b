#define _GNU_SOURCE
#include "heap.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARENA ((size_t)32 << 30)
/* The most that one process may take of a GPU which it shares. */
#define FAIR_SHARE ((size_t)512 << 20)
enum { BLOCKS = 8192, KEPT = 64, PHYSICALS = 8192, ALIGNMENT = 512 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block blocks[BLOCKS]; /* By address. */
static size_t count;
static uintptr_t arena;
static uint64_t last_id;
static struct block kept[KEPT]; /* Freed while their dma-bufs were open. */
static struct physical physicals[PHYSICALS];
static size_t physical_count;

static _Atomic enum state state;
static _Atomic pid_t owner;
static atomic_int fault;
static atomic_bool is_exiting;
static _Atomic uint64_t calls;
static _Thread_local bool is_in_callback;
_Atomic bool heap_is_copying;
bool heap_names_pools, heap_lacks_dma_buf, heap_keeps_buffer_ids, heap_uses_hmm;
int heap_sync_fault;
enum unlisted heap_unlisted;

void heap_misuse(const char *what) {
    fprintf(stderr, "stand-in driver: %s\n", what);
    abort();
}

void heap_disturb(const char *what) {
    if (getenv("STANDIN_SHARED_NODE")) heap_misuse(what);
}

enum state heap_enter(void) {
    calls++;
    if (is_in_callback) heap_misuse("called from a deallocation callback");
    if (state != IDLE && owner != getpid()) heap_misuse("called in a forked child");
    if (is_exiting && gettid() != owner) heap_misuse("called by another thread during exit");
    return state;
}

static void tear_down(void) {
    if (owner != getpid()) return;
    standin_shut_down();
    is_exiting = true;
    /* Time for a background thread to blunder in, if a scenario wants it. */
    if (getenv("STANDIN_SLOW_EXIT")) usleep(400000);
}

void heap_start(void) {
    pthread_mutex_lock(&lock);
    if (state == IDLE) {
        /* With STANDIN_PEER_MEMORY the memory can be pinned, as with a peer-memory module. */
        int protection = getenv("STANDIN_PEER_MEMORY") ? PROT_READ | PROT_WRITE : PROT_NONE;
        void *start =
            mmap(NULL, ARENA + GRANULE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) heap_misuse("no address space");
        arena = ((uintptr_t)start + GRANULE - 1) / GRANULE * GRANULE;
        owner = getpid();
        state = RUNNING;
        atexit(tear_down);
    }
    pthread_mutex_unlock(&lock);
}

int heap_fault(void) { return fault; }

static struct block *containing(uintptr_t addr) {
    size_t above = count;
    for (size_t below = 0; below < above;) {
        size_t middle = (below + above) / 2;
        if (blocks[middle].start <= addr) below = middle + 1;
        else above = middle;
    }
    for (size_t i = above; i-- > 0;)
        if (addr - blocks[i].start < blocks[i].len) return &blocks[i];
    return NULL;
}

static uintptr_t first_gap(size_t len) {
    size_t alignment = len >= GRANULE ? GRANULE : ALIGNMENT;
    uintptr_t start = arena;
    for (size_t i = 0; i < count; i++) {
        if (blocks[i].start - arena >= ARENA || blocks[i].kind == MAPPED) continue;
        if (start + len <= blocks[i].start) break;
        start = (blocks[i].start + blocks[i].len + alignment - 1) / alignment * alignment;
    }
    return len <= arena + ARENA - start ? start : 0;
}

static void insert(struct block block) {
    size_t at = count++;
    for (; at > 0 && blocks[at - 1].start > block.start; at--) blocks[at] = blocks[at - 1];
    block.id = ++last_id;
    blocks[at] = block;
    size_t used = 0;
    for (size_t i = 0; i < count; i++) used += blocks[i].kind == RESERVED ? 0 : blocks[i].len;
    if (used > FAIR_SHARE) heap_disturb("more than 512 MiB of the GPU's memory are in use");
}

/* A start of 0 asks for device memory. */
static uintptr_t add(enum kind kind, int device, uintptr_t start, size_t len) {
    pthread_mutex_lock(&lock);
    if (!start) start = first_gap(len);
    if (!len || count == BLOCKS) start = 0;
    if (start) insert((struct block){.start = start, .len = len, .kind = kind, .device = device});
    pthread_mutex_unlock(&lock);
    return start;
}

uintptr_t heap_alloc(enum kind kind, int device, size_t len) {
    if (kind != PINNED) return add(kind, device, 0, len);
    void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? 0 : add(kind, device, (uintptr_t)start, len);
}

bool heap_register(uintptr_t start, size_t len) { return add(REGISTERED, 0, start, len); }

static bool is_open(struct dma_buf dma_buf) {
    struct stat file;
    return dma_buf.inode && fstat(dma_buf.fd, &file) == 0 && file.st_ino == dma_buf.inode;
}

static void forget(struct block *block) {
    for (size_t i = 0; i < KEPT && is_open(block->dma_buf); i++) {
        if (is_open(kept[i].dma_buf)) continue;
        kept[i] = *block;
        break;
    }
    memmove(block, block + 1, (size_t)(&blocks[--count] - block) * sizeof *block);
}

bool heap_free(uintptr_t start) {
    pthread_mutex_lock(&lock);
    struct block *block = containing(start);
    bool found = block && block->start == start;
    if (found) {
        is_in_callback = true;
        if (block->on_free) block->on_free((void *)start, block->user_data);
        is_in_callback = false;
        if (block->kind == PINNED) munmap((void *)start, block->len);
        forget(block);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

void heap_reset(int device) {
    pthread_mutex_lock(&lock);
    for (size_t i = count; i-- > 0;)
        if (blocks[i].device == device) forget(&blocks[i]);
    pthread_mutex_unlock(&lock);
}

size_t heap_room(void) {
    size_t room = ARENA;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++)
        if (blocks[i].kind == DEVICE || blocks[i].kind == MAPPED) room -= blocks[i].len;
    for (size_t i = 0; i < KEPT; i++)
        if (is_open(kept[i].dma_buf)) room -= kept[i].len;
    pthread_mutex_unlock(&lock);
    return room;
}

struct physical *heap_create(size_t len, int device, bool is_rdma_capable) {
    pthread_mutex_lock(&lock);
    if (physical_count == PHYSICALS) heap_misuse("out of handles");
    struct physical *physical = &physicals[physical_count++];
    *physical = (struct physical){++last_id, len, device, is_rdma_capable};
    pthread_mutex_unlock(&lock);
    return physical;
}

bool heap_map(uintptr_t start, size_t len, const struct physical *physical) {
    pthread_mutex_lock(&lock);
    struct block *reserved = containing(start);
    bool fits = reserved && reserved->kind == RESERVED && count < BLOCKS && len == physical->len;
    fits = fits && start % GRANULE == 0 && len % GRANULE == 0;
    for (size_t offset = 0; fits && offset < len; offset += GRANULE) fits = containing(start + offset) == reserved;
    if (fits)
        insert((struct block){.start = start,
                              .len = len,
                              .kind = MAPPED,
                              .device = physical->device,
                              .physical = *physical,
                              .reserved_start = reserved->start,
                              .reserved_len = reserved->len,
                              .reserved_id = reserved->id});
    pthread_mutex_unlock(&lock);
    return fits;
}

bool heap_unmap(uintptr_t start, size_t len) {
    struct block block;
    return heap_find(start, &block) && block.kind == MAPPED && block.len == len && heap_free(start);
}

/* The body of a function that does something to the block around `addr`, if there is one. */
#define WITH_BLOCK(addr, action)            \
    pthread_mutex_lock(&lock);              \
    struct block *found = containing(addr); \
    if (found) action;                      \
    pthread_mutex_unlock(&lock);            \
    return found

bool heap_find(uintptr_t addr, struct block *block) { WITH_BLOCK(addr, *block = *found); }

bool heap_set_synced(uintptr_t addr) { WITH_BLOCK(addr, found->synced = true); }

bool heap_set_on_free(uintptr_t addr, void (*on_free)(void *, void *), void *user_data) {
    WITH_BLOCK(addr, (found->callbacks++, found->on_free = on_free, found->user_data = user_data));
}

static bool note_export(uintptr_t addr, struct dma_buf dma_buf) { WITH_BLOCK(addr, found->dma_buf = dma_buf); }

int heap_export(uintptr_t start) {
    struct stat file;
    int fd = memfd_create("stand-in dma-buf", 0);
    if (fd < 0 || write(fd, &start, sizeof start) != sizeof start || fstat(fd, &file))
        heap_misuse("out of descriptors");
    note_export(start, (struct dma_buf){fd, file.st_ino});
    return fd;
}

void standin_fail(int code) { fault = code; }

void standin_shut_down(void) {
    state = SHUT_DOWN;
    for (int device = 0; device < DEVICES; device++) heap_reset(device);
}

void standin_name_pools(void) { heap_names_pools = true; }

void standin_lack_dma_buf(void) { heap_lacks_dma_buf = true; }

void standin_keep_buffer_ids(void) { heap_keeps_buffer_ids = true; }

void standin_use_hmm(void) { heap_uses_hmm = true; }

void standin_treat_unlisted(enum unlisted how) { heap_unlisted = how; }

void standin_fail_sync(int code) { heap_sync_fault = code; }

uintptr_t standin_foreign_alloc(size_t len) { return heap_alloc(FOREIGN, 0, len); }

uint64_t standin_calls(void) { return calls; }

bool standin_is_started(void) { return state != IDLE; }
