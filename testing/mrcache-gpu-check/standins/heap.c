#define _GNU_SOURCE
#include "heap.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ARENA ((size_t)16 << 30)
enum { BLOCKS = 8192, ALIGNMENT = 512 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block blocks[BLOCKS]; /* By address. */
static size_t count;
static uintptr_t arena;
static uint64_t last_id;

static _Atomic enum state state;
static _Atomic pid_t owner;
static atomic_int fault;
static atomic_bool is_exiting;
static _Atomic uint64_t calls;
static _Thread_local bool is_in_callback;
bool heap_names_pools, heap_lacks_dma_buf;

void heap_misuse(const char *what) {
    fprintf(stderr, "stand-in driver: %s\n", what);
    abort();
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
    for (size_t i = 0; i < count; i++)
        if (addr - blocks[i].start < blocks[i].len) return &blocks[i];
    return NULL;
}

static uintptr_t first_gap(size_t len) {
    size_t alignment = len >= GRANULE ? GRANULE : ALIGNMENT;
    uintptr_t start = arena;
    for (size_t i = 0; i < count; i++) {
        if (blocks[i].start - arena >= ARENA) continue;
        if (start + len <= blocks[i].start) break;
        start = (blocks[i].start + blocks[i].len + alignment - 1) / alignment * alignment;
    }
    return len <= arena + ARENA - start ? start : 0;
}

/* A start of 0 asks for device memory. */
static uintptr_t add(enum kind kind, int device, uintptr_t start, size_t len) {
    pthread_mutex_lock(&lock);
    if (!start) start = first_gap(len);
    if (!len || count == BLOCKS) start = 0;
    if (start) {
        size_t at = count++;
        for (; at > 0 && blocks[at - 1].start > start; at--) blocks[at] = blocks[at - 1];
        blocks[at] =
            (struct block){.start = start, .len = len, .id = ++last_id, .kind = kind, .device = device};
    }
    pthread_mutex_unlock(&lock);
    return start;
}

uintptr_t heap_alloc(enum kind kind, int device, size_t len) {
    if (kind != PINNED) return add(kind, device, 0, len);
    void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? 0 : add(kind, device, (uintptr_t)start, len);
}

bool heap_register(uintptr_t start, size_t len) { return add(REGISTERED, 0, start, len); }

static void forget(struct block *block) {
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

/* The body of a function that does something to the block around `addr`, if there is one. */
#define WITH_BLOCK(addr, action)            \
    pthread_mutex_lock(&lock);              \
    struct block *found = containing(addr); \
    if (found) action;                      \
    pthread_mutex_unlock(&lock);            \
    return found

bool heap_map(uintptr_t start, bool mapped) { WITH_BLOCK(start, found->kind = mapped ? MAPPED : RESERVED); }

bool heap_find(uintptr_t addr, struct block *block) { WITH_BLOCK(addr, *block = *found); }

bool heap_set_synced(uintptr_t addr) { WITH_BLOCK(addr, found->synced = true); }

bool heap_set_on_free(uintptr_t addr, void (*on_free)(void *, void *), void *user_data) {
    WITH_BLOCK(addr, (found->callbacks++, found->on_free = on_free, found->user_data = user_data));
}

int heap_export(uintptr_t start) {
    int fd = memfd_create("stand-in dma-buf", 0);
    if (fd < 0 || write(fd, &start, sizeof start) != sizeof start) heap_misuse("out of descriptors");
    return fd;
}

void standin_fail(int code) { fault = code; }

void standin_shut_down(void) {
    state = SHUT_DOWN;
    for (int device = 0; device < DEVICES; device++) heap_reset(device);
}

void standin_name_pools(void) { heap_names_pools = true; }

void standin_lack_dma_buf(void) { heap_lacks_dma_buf = true; }

uintptr_t standin_foreign_alloc(size_t len) { return heap_alloc(FOREIGN, 0, len); }

uint64_t standin_calls(void) { return calls; }

bool standin_is_started(void) { return state != IDLE; }
