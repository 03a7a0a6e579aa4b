#include "contender.h"

#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>
#include <unistd.h>

typedef struct {
    ucs_rcache_region_t super;
    size_t key;
} region_t;

static ucs_rcache_t *cache;
static size_t page_size;
static _Alignas(128) size_t registrations[16];

static ucs_status_t reg(void *context, ucs_rcache_t *rcache, void *arg, ucs_rcache_region_t *region,
                        uint16_t flags)
{
    (void)context, (void)rcache, (void)arg, (void)flags;
    registrations[0]++;
    ((region_t *)region)->key = 1;
    return UCS_OK;
}

static void dereg(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *region)
{
    (void)context, (void)rcache, (void)region;
}

static void merge(void *context, ucs_rcache_t *rcache, void *arg, ucs_rcache_region_t *region)
{
    (void)context, (void)rcache, (void)arg, (void)region;
}

static void dump(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *region, char *text, size_t max)
{
    (void)context, (void)rcache, (void)region, (void)max;
    *text = 0;
}

int contender_open(const char *options, size_t max_entries)
{
    static const ucs_rcache_ops_t ops = {.mem_reg = reg, .mem_dereg = dereg, .merge = merge, .dump_region = dump};
    ucs_rcache_params_t params = {0};
    (void)options;
    page_size = (size_t)sysconf(_SC_PAGESIZE);
    ucs_rcache_set_default_params(&params);
    params.region_struct_size = sizeof(region_t);
    params.ucm_events = UCM_EVENT_VM_UNMAPPED;
    params.ops = &ops;
    params.flags = UCS_RCACHE_FLAG_NEED_LRU_LOCK;
    params.max_regions = max_entries;
    params.max_unreleased = 512 << 20; /* The default of UCX_RCACHE_MAX_UNRELEASED. */
    return ucs_rcache_create(&params, "bench", NULL, &cache);
}

size_t contender_use(const uintptr_t *addresses, size_t count, size_t len)
{
    size_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        ucs_rcache_region_t *region;
        if (ucs_rcache_get(cache, (void *)addresses[i], len, page_size, PROT_READ | PROT_WRITE, NULL, &region))
            break;
        sum += ((region_t *)region)->key;
        ucs_rcache_region_put(cache, region);
    }
    return sum;
}

size_t contender_registrations(void)
{
    return registrations[0];
}
