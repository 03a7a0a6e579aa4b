/* Callbacks on different threads that wait for each other, and chains of them on one. */
#include "scene.h"

static mrcache_t *cache;
static char *pages;
static atomic_int is_in_dereg, is_in_subscriber, subscriber_is_done, deregs, destroys;
static mrcache_subscription_t *subscription;
static void (*subscribers_call)(void), (*registrars_call)(void);

static void meeting_subscriber(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    if (is_in_subscriber++) return;
    EVENTUALLY(is_in_dereg);
    subscribers_call();
    subscriber_is_done = 1;
}

static int meeting_dereg(void *context, void *key) {
    if (key == pages) {
        is_in_dereg = 1;
        EVENTUALLY(is_in_subscriber);
        registrars_call();
        CHECK(subscriber_is_done);
    }
    deregs++;
    return plain_dereg(context, key);
}

static void count_destroy(void *context) {
    (void)context;
    destroys++;
}

static void flush(void) { OK(mrcache_flush(cache)); }
static void reclaim(void) { OK(mrcache_reclaim(cache)); }
static void reclaim_freed(void) { OK(mrcache_reclaim_freed(pages, PAGE)); }
static void miss(void) { cached_pages(cache, 20); }
static void close_cache(void) { mrcache_close(cache); }
static void unsubscribe(void) { mrcache_unsubscribe(subscription); }
static void wait_for_delivery(void) { OK(mrcache_wait_for_delivery()); }

/* The background thread's `dereg` waits for a subscriber, which meanwhile calls the cache. */
static void meet(void) {
    mrcache_registrar_t registrar = {.dereg = meeting_dereg, .destroy = count_destroy};
    cache = opened(registrar, "max_entries=4");
    pages = cached_pages(cache, 1);
    subscription = subscribed(pages, PAGE, meeting_subscriber);
    mrcache_report(pages, PAGE);
    EVENTUALLY(subscriber_is_done);
    if (subscribers_call != close_cache) close_cache();
    EVENTUALLY(destroys);
}

static void a_registrar_waits_for_a_subscriber_that_calls_the_cache(void) {
    void (*subscribers[])(void) = {flush, reclaim, reclaim_freed, miss, close_cache};
    void (*registrars[])(void) = {unsubscribe, wait_for_delivery};
    for (size_t s = 0; s < COUNT(subscribers); s++)
        for (size_t r = 0; r < COUNT(registrars); r++)
            subscribers_call = subscribers[s], registrars_call = registrars[r], in_child(meet);
}

static int closing_dereg(void *context, void *key) {
    if (!deregs++) close_cache();
    return plain_dereg(context, key);
}

static void the_background_thread_closes_its_own_cache(void) {
    cache = opened((mrcache_registrar_t){.dereg = closing_dereg, .destroy = count_destroy}, NULL);
    CHECK(!munmap(cached_pages(cache, 100), 50 * PAGE));
    EVENTUALLY(destroys);
    CHECK_EQ(deregs, 100);
}

static mrcache_t *pair[2];
static atomic_int arrived;

static int flushing_dereg(void *other, void *key) {
    if (arrived++ < 2) EVENTUALLY(arrived >= 2);
    OK(mrcache_flush(*(mrcache_t **)other));
    deregs++;
    return plain_dereg(other, key);
}

static void two_registrars_flush_each_others_caches(void) {
    pair[0] = opened((mrcache_registrar_t){.context = &pair[1], .dereg = flushing_dereg}, NULL);
    pair[1] = opened((mrcache_registrar_t){.context = &pair[0], .dereg = flushing_dereg}, NULL);
    pages = cached_pages(pair[0], 2000);
    for (size_t i = 0; i < 2000; i++) key_of(pair[1], pages + i * PAGE, PAGE);
    CHECK(!munmap(pages, 2000 * PAGE));
    EVENTUALLY(deregs == 4000);
}

enum { LINKS = 20000, DEEPEST = 8 };
static mrcache_handle_t *links[LINKS + 1];
static __thread int depth;

static int unlinking_dereg(void *context, void *key) {
    CHECK(++depth <= DEEPEST);
    mrcache_release(links[((char *)key - pages) / PAGE + 1]);
    depth--;
    deregs++;
    return plain_dereg(context, key);
}

static void hold_links(uint32_t flags) {
    deregs = destroys = 0;
    cache = opened((mrcache_registrar_t){.dereg = unlinking_dereg, .destroy = count_destroy}, NULL);
    pages = map_at(NULL, LINKS * PAGE);
    for (size_t i = 0; i < LINKS; i++)
        OK(mrcache_acquire_with(cache, pages + i * PAGE, PAGE, 0, flags, 0, &links[i]));
}

/* Each registration keeps a handle on the next, as in a list of descriptors. */
static void each_deregistration_releases_the_next_handle(void) {
    hold_links(MRCACHE_ACQUIRE_UNCACHED);
    mrcache_release(links[0]);
    EVENTUALLY(deregs == LINKS);
    close_cache();

    hold_links(0);
    close_cache();
    mrcache_release(links[0]);
    CHECK(deregs == LINKS && destroys == 1);
}

static int acquiring_reg(void *context, const mrcache_request_t *request, void **key) {
    if (!depth++) key_of(cache, request->addr, request->len);
    depth--;
    return plain_reg(context, request, key);
}

static void reg_acquires_the_pages_that_it_is_registering(void) {
    cache = opened((mrcache_registrar_t){.reg = acquiring_reg}, NULL);
    cached_pages(cache, 200); /* Were each to wait for itself, the watchdog would strike. */
}

CASES(CASE(a_registrar_waits_for_a_subscriber_that_calls_the_cache),
      CASE(the_background_thread_closes_its_own_cache),
      CASE(two_registrars_flush_each_others_caches),
      CASE(each_deregistration_releases_the_next_handle),
      CASE(reg_acquires_the_pages_that_it_is_registering))
