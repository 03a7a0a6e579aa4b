/* Makes one miss and two hits, with a log callback of its own, and exits with its cache open. */
#include <mrcache.h>
#include <stdlib.h>

static int reg(void *context, const mrcache_request_t *request, void **key) {
    (void)request;
    *key = context;
    return 0;
}

static int dereg(void *context, void *key) {
    return context != key;
}

static void count(void *messages, uint32_t level, const char *message) {
    (void)level, (void)message;
    ++*(int *)messages;
}

int main(void) {
    static int messages;
    mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = reg, .dereg = dereg};
    mrcache_t *cache;
    mrcache_handle_t *handle;
    void *buffer = calloc(1, 100);
    if (mrcache_open(&registrar, NULL, &cache) || mrcache_set_log(MRCACHE_LOG_DEBUG, count, &messages)) return 1;
    for (int request = 0; request < 3; request++) {
        if (mrcache_acquire(cache, buffer, 100, MRCACHE_ACCESS_LOCAL_WRITE, &handle)) return 1;
        mrcache_release(handle);
    }
    return messages == 0;
}
