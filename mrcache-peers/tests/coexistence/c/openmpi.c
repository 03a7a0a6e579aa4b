/* Open MPI's grdma cache, made as its transports make it. That is when Open MPI patches libc. */
#include "peer.h"
#include <mpi.h>
#include <opal_config.h>

#include <opal/mca/rcache/base/base.h>

struct region {
    mca_rcache_base_registration_t super;
    uint64_t pin;
};

static const struct pins *pins;
static mca_rcache_base_module_t *cache;

static int reg(void *context, void *addr, size_t len, mca_rcache_base_registration_t *region) {
    (void)context;
    ((struct region *)region)->pin = pins->pin(addr, len);
    return 0;
}

static int dereg(void *context, mca_rcache_base_registration_t *region) {
    (void)context;
    pins->unpin(((struct region *)region)->pin);
    return 0;
}

void peer_open(const struct pins *given) {
    static mca_rcache_base_resources_t resources = {"peer", NULL, sizeof(struct region), reg, dereg};
    pins = given;
    MUST(MPI_Init(NULL, NULL));
    cache = mca_rcache_base_module_create("grdma", NULL, &resources);
    MUST(cache == NULL);
}

struct sight peer_look(void *addr, size_t len) {
    mca_rcache_base_registration_t *region;
    MUST(cache->rcache_register(cache, addr, len, 0, MCA_RCACHE_ACCESS_ANY, &region));
    uint64_t pin = ((struct region *)region)->pin;
    struct sight sight = {pin, pins->read(pin, addr)};
    MUST(cache->rcache_deregister(cache, region));
    return sight;
}

void peer_close(void) {
    MUST(mca_rcache_base_module_destroy(cache));
    MUST(MPI_Finalize());
}
