#include "contender.h"
#include "pins.h"

#include <mrcache.h>
#include <stdio.h>

static mrcache_t *cache;

static int reg(void *context, const mrcache_request_t *request, void **key)
{
    (void)context;
    *key = (void *)pin_or_count((uintptr_t)request->addr, request->len);
    return 0;
}

static int dereg(void *context, void *key)
{
    (void)context;
    unpin_or_count((size_t)key);
    return 0;
}

int contender_open(const char *options, size_t max_entries)
{
    mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = reg, .dereg = dereg};
    char limited[256];
    snprintf(limited, sizeof limited, "%s,max_bytes=inf,max_entries=%zu", options, max_entries);
    return mrcache_open(&registrar, max_entries ? limited : options, &cache);
}

/* As `contender_new_buffers`, from the registered allocator. */
size_t contender_allocated_buffers(size_t count, size_t len, size_t written)
{
    static mrcache_allocator_t *allocator;
    size_t keys = 0;
    if (!allocator) mrcache_allocator_open(cache, MRCACHE_ACCESS_LOCAL_WRITE, 0, &allocator);
    for (mrcache_buffer_t *buffer; count-- && !mrcache_alloc(allocator, len, &buffer); mrcache_free(buffer)) {
        memset(mrcache_buffer_addr(buffer), 1, written);
        keys += mrcache_key(mrcache_buffer_handle(buffer)) != NULL;
    }
    return keys;
}

/* Asks for a registration in the background, or returns NULL. */
void *contender_ask(uintptr_t addr, size_t len)
{
    mrcache_acquiring_t *acquiring;
    mrcache_acquire_in_background(cache, (void *)addr, len, MRCACHE_ACCESS_LOCAL_WRITE, NULL, &acquiring);
    return acquiring;
}

/* Waits for what was asked for, and releases it. Returns 0 on success. */
int contender_await(void *acquiring)
{
    mrcache_handle_t *handle;
    int status;
    while (!(status = mrcache_acquiring_poll(acquiring, &handle)) && !handle) usleep(100);
    mrcache_acquiring_free(acquiring);
    mrcache_release(handle);
    return status;
}

static inline void *acquire(uintptr_t addr, size_t len, int writes)
{
    mrcache_handle_t *handle;
    mrcache_acquire(cache, (void *)addr, len, writes ? MRCACHE_ACCESS_LOCAL_WRITE : 0, &handle);
    return handle;
}

static inline size_t key_of(void *handle)
{
    return (size_t)mrcache_key(handle);
}

static inline void release(void *handle)
{
    mrcache_release(handle);
}

#include "calls.h"
