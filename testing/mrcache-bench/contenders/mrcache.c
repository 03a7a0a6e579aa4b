#include "contender.h"

#include <mrcache.h>
#include <stdio.h>

static mrcache_t *cache;
static _Alignas(128) size_t registrations[16];

static int reg(void *context, const mrcache_request_t *request, void **key)
{
    (void)context, (void)request;
    registrations[0]++;
    *key = (void *)1;
    return 0;
}

static int dereg(void *context, void *key)
{
    (void)context, (void)key;
    return 0;
}

int contender_open(const char *options, size_t max_entries)
{
    mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = reg, .dereg = dereg};
    char all[256];
    snprintf(all, sizeof all, "%s,max_bytes=inf,max_entries=%zu", options, max_entries);
    return mrcache_open(&registrar, all, &cache);
}

size_t contender_use(const uintptr_t *addresses, size_t count, size_t len)
{
    size_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        mrcache_handle_t *handle;
        if (mrcache_acquire(cache, (void *)addresses[i], len, MRCACHE_ACCESS_LOCAL_WRITE, &handle))
            break;
        sum += (size_t)mrcache_key(handle);
        mrcache_release(handle);
    }
    return sum;
}

size_t contender_registrations(void)
{
    return registrations[0];
}
