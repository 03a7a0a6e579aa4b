/*
 * A cache in the shape of NCCL's, on top of mrcache: register and deregister.
 *
 * A registration is shared by all who have registered bytes inside it, and ends with the last of
 * them. Each gets the same pointer, and deregisters it once. Unlike a plain count of users, this
 * never shares a registration whose memory has been freed and mapped again meanwhile.
 */
#ifndef COLLECTIVE_CACHE_H
#define COLLECTIVE_CACHE_H

#include <mrcache.h>

typedef mrcache_t collective_cache_t;
typedef mrcache_handle_t collective_region_t;

/* A limit of zero keeps nothing that is idle. These functions return MRCACHE_ codes. */
static inline int collective_open(const mrcache_registrar_t *network, collective_cache_t **cache) {
    return mrcache_open(network, "max_entries=0", cache);
}

/* `dmabuf_fd` is -1, or a dma-buf that has the buffer at `offset`. It may be closed afterwards.
 * An empty buffer gets the region NULL, which has a null key and can be deregistered. */
static inline int collective_register(collective_cache_t *cache, void *buffer, size_t size,
                                      int dmabuf_fd, uint64_t offset, collective_region_t **region) {
    *region = NULL;
    if (!size) return MRCACHE_OK;
    const uint32_t access =
        MRCACHE_ACCESS_LOCAL_WRITE | MRCACHE_ACCESS_REMOTE_READ | MRCACHE_ACCESS_REMOTE_WRITE;
    mrcache_acquire_options_t options = {
        .struct_size = sizeof options,
        .flags = dmabuf_fd < 0 ? 0 : MRCACHE_ACQUIRE_DMABUF,
        .dmabuf_fd = dmabuf_fd,
        .dmabuf_offset = offset,
    };
    int status = mrcache_acquire_with_options(cache, buffer, size, access, &options, region);
    *region = mrcache_canonical(*region);
    return status;
}

/* What the network's registrar has made. */
static inline void *collective_key(const collective_region_t *region) { return mrcache_key(region); }

static inline void collective_deregister(collective_region_t *region) { mrcache_release(region); }

static inline void collective_close(collective_cache_t *cache) { mrcache_close(cache); }

#endif
