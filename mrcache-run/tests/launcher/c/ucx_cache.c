/* A plug-in with a cache of UCX 1.13's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>

static int made;

static ucs_status_t reg(void *context, ucs_rcache_t *from, void *arg, ucs_rcache_region_t *region, uint16_t flags) {
    (void)context, (void)from, (void)arg, (void)region, (void)flags;
    made++;
    return UCS_OK;
}

static void nothing(void) {}

/* Asks the cache for some bytes, and returns how many registrations it has made so far. */
int ask_ucx(void *base, size_t size) {
    static ucs_rcache_ops_t ops = {.mem_reg = reg};
    ops.mem_dereg = (__typeof__(ops.mem_dereg))nothing;
    ops.dump_region = (__typeof__(ops.dump_region))nothing;
    ucs_rcache_params_t params = {
        .region_struct_size = sizeof(ucs_rcache_region_t),
        .alignment = 4096,
        .max_alignment = 4096,
        .ucm_events = UCM_EVENT_VM_UNMAPPED,
        .ucm_event_priority = 1000,
        .ops = &ops,
        .max_regions = ULONG_MAX,
        .max_size = SIZE_MAX,
        .max_unreleased = SIZE_MAX,
    };
    static ucs_rcache_t *cache;
    ucs_rcache_region_t *region;
    if (!cache && ucs_rcache_create(&params, "test", NULL, &cache) != UCS_OK) return -1;
    if (ucs_rcache_get(cache, base, size, PROT_READ, NULL, &region) != UCS_OK) return -1;
    ucs_rcache_region_put(cache, region);
    return made;
}

/* Whether the cache notices a system call in a library that is loaded after it. */
int is_fresh(void) {
    char *page = mmap(NULL, 2 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ask_ucx(page + 4096, 4096);
    void (*discard)(void *) = dlsym(dlopen(getenv("BUFFER_LIBRARY"), RTLD_NOW), "discard");
    if (ask_ucx(page, 4096) != 2 || ask_ucx(page, 4096) != 2) return -1;
    discard(page);
    return ask_ucx(page, 4096) == 3;
}
