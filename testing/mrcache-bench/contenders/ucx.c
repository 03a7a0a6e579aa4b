#include "contender.h"
#include "pins.h"

#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>

typedef struct {
    ucs_rcache_region_t super;
    size_t key;
} region_t;

static ucs_rcache_t *cache;
static size_t page_size;

static ucs_status_t reg(void *context, ucs_rcache_t *rcache, void *arg, ucs_rcache_region_t *region,
                        uint16_t flags)
{
    (void)context, (void)rcache, (void)arg, (void)flags;
    ((region_t *)region)->key = pin_or_count(region->super.start, region->super.end - region->super.start);
    return UCS_OK;
}

static void dereg(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *region)
{
    (void)context, (void)rcache;
    unpin_or_count(((region_t *)region)->key);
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
    params.max_regions = max_entries ? max_entries : SIZE_MAX;
    params.max_unreleased = 512 << 20; /* The default of UCX_RCACHE_MAX_UNRELEASED. */
    return ucs_rcache_create(&params, "bench", NULL, &cache);
}

static inline void *acquire(uintptr_t addr, size_t len, int writes)
{
    ucs_rcache_region_t *region;
    int protection = writes ? PROT_READ | PROT_WRITE : PROT_READ;
    return ucs_rcache_get(cache, (void *)addr, len, page_size, protection, NULL, &region) ? NULL : region;
}

static inline size_t key_of(void *handle)
{
    return ((region_t *)handle)->key;
}

static inline void release(void *handle)
{
    ucs_rcache_region_put(cache, handle);
}
