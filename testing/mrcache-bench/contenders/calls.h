/*
 * Each way to get a hit through mrcache.h, and through the adapters under examples/c. Each loop
 * acquires, reads the key of, and releases every request, and returns the sum of the keys. A
 * request's `place` picks its tag or its rights.
 */
#include "../../../examples/c/collective_cache.h"
#include "../../../examples/c/fabric_cache.h"

#include <sys/syscall.h>

#define WRITE MRCACHE_ACCESS_LOCAL_WRITE
#define OPTIONS(...) (&(mrcache_acquire_options_t){.struct_size = sizeof(mrcache_acquire_options_t), __VA_ARGS__})

/* The statements get `addr`, `len` and `place`, and set `handle`. */
#define CALLS(name, ...)                                                       \
    size_t calls_##name(const request_t *requests, size_t count)               \
    {                                                                          \
        size_t sum = 0;                                                        \
        for (const request_t *it = requests; it < requests + count; it++) {    \
            void *addr = (void *)it->addr;                                     \
            size_t len = it->len, place __attribute__((unused)) = it->place;   \
            mrcache_handle_t *handle;                                          \
            __VA_ARGS__;                                                       \
            sum += (size_t)mrcache_key(handle);                                \
            mrcache_release(handle);                                           \
        }                                                                      \
        return sum;                                                            \
    }

CALLS(plain, mrcache_acquire(cache, addr, len, WRITE, &handle))
CALLS(kind, mrcache_acquire_with(cache, addr, len, WRITE, 0, MRCACHE_MEMORY_HOST, &handle))
CALLS(argument, mrcache_acquire_with_options(cache, addr, len, WRITE, OPTIONS(.argument = addr), &handle))
CALLS(find, mrcache_find(cache, addr, len, WRITE, NULL, &handle))
CALLS(tags, mrcache_acquire_with_options(cache, addr, len, WRITE, OPTIONS(.tag = 1 + place), &handle))
CALLS(rights, mrcache_acquire(cache, addr, len, MRCACHE_ACCESS_REMOTE_WRITE << (place & 1), &handle))
CALLS(canonical, mrcache_acquire_with_options(cache, addr, len, WRITE, OPTIONS(.argument = addr), &handle);
      handle = mrcache_canonical(handle))
CALLS(clone, mrcache_handle_t *first; mrcache_acquire(cache, addr, len, WRITE, &first);
      mrcache_clone(first, &handle); mrcache_release(first))

/* A file in memory stands for a dma-buf that has every address. */
static int dmabuf;

CALLS(dmabuf, mrcache_acquire_with_options(cache, addr, len, WRITE,
      OPTIONS(.flags = MRCACHE_ACQUIRE_DMABUF, .dmabuf_fd = dmabuf, .dmabuf_offset = (uintptr_t)addr), &handle))

static fabric_cache_t fabric;

size_t calls_fabric(const request_t *requests, size_t count)
{
    size_t sum = 0;
    for (const request_t *it = requests; it < requests + count; it++) {
        fabric_entry_t *entry;
        if (fabric_cache_search(&fabric, &(fabric_info_t){{(void *)it->addr, it->len}, MRCACHE_ACCESS_REMOTE_WRITE, 0, &sum}, &entry)) break;
        sum += (size_t)entry->data;
        fabric_cache_delete(entry);
    }
    return sum;
}

static collective_cache_t *collective;

/* That cache shares a region only while somebody has it, so each stays registered once. */
size_t calls_collective(const request_t *requests, size_t count)
{
    size_t sum = 0;
    for (const request_t *it = requests; it < requests + count; it++) {
        collective_region_t *region;
        size_t before = tally.registrations;
        if (collective_register(collective, (void *)it->addr, it->len, -1, 0, &region)) break;
        sum += (size_t)collective_key(region);
        if (tally.registrations == before) collective_deregister(region);
    }
    return sum;
}

static int add_region(fabric_cache_t *unused, fabric_entry_t *entry)
{
    (void)unused;
    entry->data = (void *)count_registration(entry->info.iov.iov_len);
    return 0;
}

static void delete_region(fabric_cache_t *unused, fabric_entry_t *entry)
{
    (void)unused, (void)entry;
}

/* Follows `contender_open`. Returns 0 on success. */
int calls_open(void)
{
    mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = reg, .dereg = dereg};
    fabric = (fabric_cache_t){.add_region = add_region, .delete_region = delete_region};
    dmabuf = syscall(SYS_memfd_create, "dma-buf", 0);
    return ftruncate(dmabuf, 1L << 56) || setenv("MRCACHE_MAX_BYTES", "inf", 1) ||
           fabric_cache_init(&fabric) || collective_open(&registrar, &collective);
}
