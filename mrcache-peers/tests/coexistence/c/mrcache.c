/* A second copy of mrcache: the C library. */
#include "peer.h"
#include <mrcache.h>

static const struct pins *pins;
static mrcache_t *cache;

static int reg(void *context, const mrcache_request_t *request, void **key) {
    (void)context;
    *key = (void *)pins->pin(request->addr, request->len);
    return 0;
}

static int dereg(void *context, void *key) {
    (void)context;
    pins->unpin((uint64_t)key);
    return 0;
}

void peer_open(const struct pins *given) {
    mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = reg, .dereg = dereg};
    pins = given;
    /* The default would take the test's ring of io_uring for one that can give advice. */
    MUST(mrcache_open(&registrar, "monitors=memhooks", &cache));
}

struct sight peer_look(void *addr, size_t len) {
    mrcache_handle_t *handle;
    MUST(mrcache_acquire(cache, addr, len, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
    uint64_t pin = (uint64_t)mrcache_key(handle);
    struct sight sight = {pin, pins->read(pin, addr)};
    mrcache_release(handle);
    return sight;
}

void peer_close(void) {
    mrcache_close(cache);
}
