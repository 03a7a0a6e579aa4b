/* UCX's ucs_rcache. UCX patches libc when this is loaded. */
#include "peer.h"
#include <limits.h>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp_version.h>
#include <ucs/memory/rcache.h>

struct region {
    ucs_rcache_region_t super;
    uint64_t pin;
};

static const struct pins *pins;
static ucs_rcache_t *cache;

static ucs_status_t reg(void *context, ucs_rcache_t *from, void *arg, ucs_rcache_region_t *region,
                        uint16_t flags) {
    (void)context, (void)from, (void)arg, (void)flags;
    ucs_pgt_region_t range = region->super;
    ((struct region *)region)->pin = pins->pin((void *)range.start, range.end - range.start);
    return UCS_OK;
}

static void dereg(void *context, ucs_rcache_t *from, ucs_rcache_region_t *region) {
    (void)context, (void)from;
    pins->unpin(((struct region *)region)->pin);
}

static void nothing(void) {}

void peer_open(const struct pins *given) {
    static ucs_rcache_ops_t ops = {.mem_reg = reg, .mem_dereg = dereg};
    ops.dump_region = (__typeof__(ops.dump_region))nothing;
    ucs_rcache_params_t params = {
        .region_struct_size = sizeof(struct region),
        .ucm_events = UCM_EVENT_VM_UNMAPPED,
        .ucm_event_priority = 1000,
        .ops = &ops,
        .max_regions = ULONG_MAX,
        .max_size = SIZE_MAX,
        .max_unreleased = SIZE_MAX,
    };
#if UCP_API_MINOR > 13
    ops.merge = (__typeof__(ops.merge))nothing;
    params.flags = UCS_RCACHE_FLAG_NEED_LRU_LOCK;
#else
    params.alignment = params.max_alignment = 4096;
#endif
    pins = given;
    MUST(ucs_rcache_create(&params, "peer", NULL, &cache));
}

struct sight peer_look(void *addr, size_t len) {
    ucs_rcache_region_t *region;
#if UCP_API_MINOR > 13
    MUST(ucs_rcache_get(cache, addr, len, 4096, PROT_READ | PROT_WRITE, NULL, &region));
#else
    MUST(ucs_rcache_get(cache, addr, len, PROT_READ | PROT_WRITE, NULL, &region));
#endif
    uint64_t pin = ((struct region *)region)->pin;
    struct sight sight = {pin, pins->read(pin, addr)};
    ucs_rcache_region_put(cache, region);
    return sight;
}

void peer_close(void) {
    ucs_rcache_destroy(cache);
}
