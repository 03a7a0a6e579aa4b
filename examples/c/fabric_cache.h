/*
 * A cache in the shape of libfabric's, on top of mrcache: search, find, delete and flush.
 *
 * As there, a provider supplies two functions that register and deregister, and keeps one entry
 * pointer for each registration. It deletes that entry once for each search or find that gave it.
 * Any thread may call, and no call needs a lock. A key that a peer may use opens the buffer's own
 * bytes and no others.
 */
#ifndef FABRIC_CACHE_H
#define FABRIC_CACHE_H

#include <errno.h>
#include <mrcache.h>
#include <stdlib.h>
#include <sys/uio.h>

typedef struct {
    struct iovec iov;
    /* MRCACHE_ACCESS_ bits. */
    uint32_t access;
    /* The provider's own flags, such as on-demand paging. Entries with other flags stay apart. */
    uint64_t flags;
    /* Anything that the provider wants to see in `add_region`. */
    void *context;
} fabric_info_t;

typedef struct {
    /* What is registered. For a search without remote rights, that may be more than it asked for. */
    fabric_info_t info;
    /* The provider's registration. */
    void *data;
    struct fabric_cache *cache;
    /* NULL for an empty buffer, whose entry is not cached. */
    mrcache_handle_t *handle;
} fabric_entry_t;

typedef struct fabric_cache {
    /* The provider fills in these. `add_region` sets `entry->data`, and returns 0 or -errno. */
    void *domain;
    int (*add_region)(struct fabric_cache *cache, fabric_entry_t *entry);
    void (*delete_region)(struct fabric_cache *cache, fabric_entry_t *entry);
    /* How many registrations the device has room for, or 0. */
    size_t most_regions;

    mrcache_t *entries;
} fabric_cache_t;

static inline int fabric_reg(void *context, const mrcache_request_t *request, void **key) {
    fabric_cache_t *cache = context;
    fabric_entry_t *entry = calloc(1, sizeof *entry);
    if (!entry) return -ENOMEM;
    entry->info = (fabric_info_t){{request->addr, request->len}, request->access, request->tag,
                                  request->argument};
    entry->cache = cache;
    int status = cache->add_region(cache, entry);
    if (status) free(entry);
    else *key = entry;
    return status;
}

static inline int fabric_dereg(void *context, void *key) {
    fabric_cache_t *cache = context;
    cache->delete_region(cache, key);
    free(key);
    return 0;
}

/* Returns an MRCACHE_ code. */
static inline int fabric_cache_init(fabric_cache_t *cache) {
    mrcache_registrar_t registrar = {
        .struct_size = sizeof registrar,
        .context = cache,
        .reg = fabric_reg,
        .dereg = fabric_dereg,
        .most_registrations = cache->most_regions,
        .flags = MRCACHE_REGISTRAR_NESTED_RIGHTS | MRCACHE_REGISTRAR_EXACT_RANGES,
    };
    return mrcache_open(&registrar, NULL, &cache->entries);
}

/* The cache's struct must last until the last entry has been deleted. */
static inline void fabric_cache_cleanup(fabric_cache_t *cache) { mrcache_close(cache->entries); }

/* Turns a handle into its entry. Every user of the entry gets the same canonical handle, so only the
 * first stores it, and threads that hit write to no shared line. */
static inline fabric_entry_t *fabric_entry_of(mrcache_handle_t *handle) {
    fabric_entry_t *entry = mrcache_key(handle);
    handle = mrcache_canonical(handle);
    if (entry && !__atomic_load_n(&entry->handle, __ATOMIC_RELAXED))
        __atomic_store_n(&entry->handle, handle, __ATOMIC_RELAXED);
    return entry;
}

/* mrcache refuses an empty buffer, but a provider's callers expect a registration for it. */
static inline int fabric_register_empty(fabric_cache_t *cache, const fabric_info_t *info,
                                        fabric_entry_t **entry) {
    mrcache_request_t request = {.struct_size = sizeof request, .addr = info->iov.iov_base,
                                 .access = info->access, .tag = info->flags, .argument = info->context};
    void *key = NULL;
    int status = fabric_reg(cache, &request, &key);
    *entry = key;
    return status ? MRCACHE_ERR_REGISTRAR_FAILED : MRCACHE_OK;
}

static inline mrcache_acquire_options_t fabric_options(const fabric_info_t *info) {
    return (mrcache_acquire_options_t){.struct_size = sizeof(mrcache_acquire_options_t),
                                       .tag = info->flags,
                                       .argument = info->context};
}

/* Finds an entry or registers one. Returns an MRCACHE_ code. */
static inline int fabric_cache_search(fabric_cache_t *cache, const fabric_info_t *info,
                                      fabric_entry_t **entry) {
    if (!info->iov.iov_len) return fabric_register_empty(cache, info, entry);
    mrcache_acquire_options_t options = fabric_options(info);
    mrcache_handle_t *handle;
    int status = mrcache_acquire_with_options(cache->entries, info->iov.iov_base, info->iov.iov_len,
                                              info->access, &options, &handle);
    *entry = fabric_entry_of(handle);
    return status;
}

/* The entry that a search would find without registering, or NULL. */
static inline fabric_entry_t *fabric_cache_find(fabric_cache_t *cache, const fabric_info_t *info) {
    mrcache_acquire_options_t options = fabric_options(info);
    mrcache_handle_t *handle;
    mrcache_find(cache->entries, info->iov.iov_base, info->iov.iov_len, info->access, &options,
                 &handle);
    return fabric_entry_of(handle);
}

static inline void fabric_cache_delete(fabric_entry_t *entry) {
    mrcache_handle_t *handle = __atomic_load_n(&entry->handle, __ATOMIC_RELAXED);
    if (handle) mrcache_release(handle);
    else fabric_dereg(entry->cache, entry);
}

/* Deregisters one idle entry, and returns whether there was one. */
static inline int fabric_cache_flush(fabric_cache_t *cache) {
    int evicted;
    mrcache_evict(cache->entries, &evicted);
    return evicted;
}

#endif
