/* Uses all that allocates, with whatever monitors start, for a leak checker to watch. */
#include "judge.h"
#include "ledger.h"
#include <pthread.h>

enum { SIZE = 1 << 16 };

static mrcache_t *cache;
static pins_t *pins;

static void hear(void *context, void *addr, size_t len, uint32_t cause) {
    (void)addr, (void)len, (void)cause;
    ++*(atomic_int *)context;
}

static void read_message(void *context, uint32_t level, const char *message) {
    (void)context;
    CHECK(level > MRCACHE_LOG_ERROR && strlen(message));
}

/* Returns a handle, which outlives the thread and the cache. */
static void *work(void *pages) {
    atomic_int events = 0;
    mrcache_subscription_t *subscription;
    OK(mrcache_subscribe(pages, SIZE, hear, &events, &subscription));
    for (int i = 0; i < 3; i++) {
        CHECK(is_fresh(cache, pins, map_at(pages, SIZE), SIZE));
        CHECK(is_fresh(cache, pins, pages, SIZE));
        mrcache_report(pages, SIZE);
    }
    OK(mrcache_wait_for_delivery());
    CHECK(events);
    mrcache_unsubscribe(subscription);

    mrcache_handle_t *handle, *clone;
    char text[200];
    REFUSED(mrcache_acquire(cache, pages, SIZE_MAX, 0, &handle), MRCACHE_ERR_RANGE_WRAPS, "wrap");
    OK(mrcache_options(cache, text, sizeof text));
    OK(mrcache_acquire(cache, pages, SIZE, 0, &handle));
    OK(mrcache_clone(handle, &clone));
    mrcache_release(handle);
    return clone;
}

int main(int argc, char **argv) {
    char *pages = map_at(NULL, SIZE);
    for (int round = 0; round < 4; round++) {
        OK(mrcache_set_log(MRCACHE_LOG_DEBUG, read_message, NULL));
        cache = judged_open(&pins, round % 2 ? "monitors=manual" : NULL);
        pthread_t thread;
        void *handle;
        CHECK(!pthread_create(&thread, NULL, work, pages) && !pthread_join(thread, &handle));
        if (argc == 1 || strcmp(argv[1], "leak")) mrcache_close(cache);
        mrcache_release(handle);
    }
    cache = NULL, pins = NULL;
    return 0;
}
