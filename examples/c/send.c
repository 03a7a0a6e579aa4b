/*
 * Moves data through cached pins, from buffers that are freed and reused, and checks every byte.
 *
 *     cc send.c $(pkg-config --cflags --libs mrcache) -o send
 *     ./send
 *     ./send monitors=manual    # Nothing reports the frees, so the bytes go wrong.
 */
#include "pins.h"
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>

enum { SIZE = 256 * 1024, BUFFERS = 20, SENDS = 10 };

static char received[SIZE];

/* Returns what went wrong, or NULL. */
static const char *send_buffer(mrcache_t *cache, pins_t *pins, const char *buffer) {
    mrcache_handle_t *handle;
    if (mrcache_acquire(cache, buffer, SIZE, 0, &handle)) return mrcache_last_error();
    int status = pins_transfer(pins, mrcache_key(handle), buffer, SIZE, received);
    mrcache_release(handle);
    if (status) return strerror(-status);
    return memcmp(buffer, received, SIZE) ? "wrong bytes arrived" : NULL;
}

static const char *send_all(mrcache_t *cache, pins_t *pins) {
    const char *failure = NULL;
    for (int i = 0; i < BUFFERS && !failure; i++) {
        char *buffer = malloc(SIZE);
        if (!buffer) return "out of memory";
        for (int j = 0; j < SENDS && !failure; j++) {
            memset(buffer, i * SENDS + j, SIZE);
            failure = send_buffer(cache, pins, buffer);
        }
        free(buffer); /* The cache notices by itself. */
    }
    return failure;
}

static const char *report(mrcache_t *cache) {
    char monitors[64];
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    if (mrcache_monitors(cache, monitors, sizeof monitors) || mrcache_counters(cache, &counters))
        return mrcache_last_error();
    printf("every byte arrived: monitors=%s hits=%" PRIu64 " misses=%" PRIu64 "\n", monitors,
           counters.hits, counters.misses);
    return NULL;
}

int main(int argc, char **argv) {
    mallopt(M_MMAP_THRESHOLD, SIZE); /* Each free gives its pages back to the kernel. */
    pins_t *pins = pins_open();
    if (!pins) return perror("io_uring cannot be used here"), 1;

    mrcache_t *cache;
    const char *failure = NULL;
    if (mrcache_open(pins_registrar(pins), argc > 1 ? argv[1] : NULL, &cache)) {
        failure = mrcache_last_error();
        pins_destroy(pins);
    }
    if (!failure) failure = send_all(cache, pins);
    if (!failure) failure = report(cache);
    if (failure) fprintf(stderr, "error: %s\n", failure);
    mrcache_close(cache);
    return failure != NULL;
}
