/* A plug-in with a cache of UCX 1.13's. `is_fresh` says whether the cache notices a call that
 * UCX's own hooks cannot hear, made by a library that is loaded after the cache. */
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

int is_fresh(void) {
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
    ucs_rcache_t *cache;
    ucs_rcache_region_t *region;
    if (ucs_rcache_create(&params, "test", NULL, &cache) != UCS_OK) return -1;
    void (*discard)(void *) = dlsym(dlopen(getenv("BUFFER_LIBRARY"), RTLD_NOW), "discard");
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int request = 0; request < 4; request++) {
        if (ucs_rcache_get(cache, page, 4096, PROT_READ, NULL, &region) != UCS_OK) return -1;
        ucs_rcache_region_put(cache, region);
        if (request == 1) discard(page);
    }
    ucs_rcache_destroy(cache);
    return made == 2;
}
