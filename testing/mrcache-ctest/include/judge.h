/* The kernel as the judge of freshness, for the C tests. */
#ifndef JUDGE_H
#define JUDGE_H

#include "check.h"
#include "pins.h"

/* Writes new bytes to `buffer`, and says whether the kernel reads them through the pin. */
static inline int sees_new_bytes(pins_t *pins, void *key, char *buffer, size_t len) {
    static unsigned char stamp;
    static char seen[1 << 20];
    CHECK(len <= sizeof seen);
    memset(buffer, stamp++ % 255 + 1, len);
    CHECK_EQ(pins_transfer(pins, key, buffer, len, seen), 0);
    return !memcmp(buffer, seen, len);
}

/* The same, through the pin that the cache now gives for `buffer`. */
static inline int is_fresh(mrcache_t *cache, pins_t *pins, char *buffer, size_t len) {
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, buffer, len, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
    int fresh = sees_new_bytes(pins, mrcache_key(handle), buffer, len);
    mrcache_release(handle);
    return fresh;
}

/* Opens a cache on a ring of its own, which lasts until the cache has gone. */
static inline mrcache_t *judged_open(pins_t **pins, const char *options) {
    mrcache_t *cache;
    if (!(*pins = pins_open())) FAIL("io_uring: %s", strerror(errno));
    OK(mrcache_open(pins_registrar(*pins), options, &cache));
    return cache;
}

#endif
