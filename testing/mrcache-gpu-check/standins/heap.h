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

struct block {
    uintptr_t start;
    size_t len;
    uint64_t id;
    enum kind kind;
    int device;
    bool synced;
    int callbacks;
    void (*on_free)(void *start, void *user_data);
    void *user_data;
};

_Noreturn void heap_misuse(const char *what);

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
/* Gives a whole reservation new pages, or takes them away. Its ID stays: the worst case. */
bool heap_map(uintptr_t start, bool mapped);

bool heap_find(uintptr_t addr, struct block *block);
bool heap_set_synced(uintptr_t addr);
bool heap_set_on_free(uintptr_t addr, void (*on_free)(void *, void *), void *user_data);
/* A descriptor to stand for a dma-buf that begins at `start`, from which `start` can be read. */
int heap_export(uintptr_t start);

/* Set by the controls below. */
extern bool heap_names_pools, heap_lacks_dma_buf;

/* For the scenarios. No real driver has these. */
void standin_fail(int code);
void standin_shut_down(void);
void standin_name_pools(void);
void standin_lack_dma_buf(void);
uintptr_t standin_foreign_alloc(size_t len);
uint64_t standin_calls(void);
bool standin_is_started(void);

#endif
