/* A registrar for the C tests that pins nothing, and records what it is asked. */
#ifndef LEDGER_H
#define LEDGER_H

#include "check.h"
#include <mrcache.h>
#include <stdatomic.h>
#include <sys/mman.h>

typedef struct {
    atomic_int regs, deregs, retirements, destroys;
    /* What the callbacks return. */
    atomic_int reg_status, dereg_status;
    /* Tests of one thread may read these. */
    mrcache_request_t last, last_retired;
} ledger_t;

/* The key is the registration's serial number, from 1. */
static inline int ledger_reg(void *context, const mrcache_request_t *request, void **key) {
    ledger_t *ledger = context;
    if (ledger->reg_status) return ledger->reg_status;
    ledger->last = *request;
    *key = (void *)(intptr_t)++ledger->regs;
    return 0;
}

static inline int ledger_dereg(void *context, void *key) {
    ledger_t *ledger = context;
    CHECK((intptr_t)key >= 1 && (intptr_t)key <= ledger->regs);
    ledger->deregs++;
    return ledger->dereg_status;
}

static inline void ledger_destroy(void *context) {
    ledger_t *ledger = context;
    CHECK_EQ(ledger->deregs, ledger->regs);
    ledger->destroys++;
}

static inline void ledger_retired(void *context, void *key, const mrcache_request_t *request) {
    ledger_t *ledger = context;
    CHECK(key);
    ledger->last_retired = *request;
    ledger->retirements++;
}

static inline mrcache_registrar_t ledger_registrar(ledger_t *ledger) {
    return (mrcache_registrar_t){.struct_size = sizeof(mrcache_registrar_t), .context = ledger,
                                 .reg = ledger_reg, .dereg = ledger_dereg,
                                 .destroy = ledger_destroy, .retired = ledger_retired};
}

static inline mrcache_t *ledger_open(ledger_t *ledger, const char *options) {
    mrcache_registrar_t registrar = ledger_registrar(ledger);
    mrcache_t *cache;
    OK(mrcache_open(&registrar, options, &cache));
    return cache;
}

/* Acquires and releases, and returns the key. */
static inline intptr_t key_of(mrcache_t *cache, const void *addr, size_t len) {
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, addr, len, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
    intptr_t key = (intptr_t)mrcache_key(handle);
    mrcache_release(handle);
    return key;
}

/* New pages, at `addr` unless that is null. */
static inline char *map_at(void *addr, size_t len) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (addr ? MAP_FIXED : 0);
    char *pages = mmap(addr, len, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

#endif
