/* An open cache takes little of a batch job's `ulimit -v`. */
#include "scene.h"
#include <fcntl.h>
#include <sys/resource.h>

enum { MIB = 1 << 20, PROMISED = 16 * MIB };

static long address_space(void) {
    char text[64] = {0};
    int file = open("/proc/self/statm", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0 && !close(file));
    return atol(text) * PAGE;
}

static void drop_message(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message;
}

/* The background thread deregisters, fails to, and logs. None of that may give it a heap. */
static mrcache_t *busy_cache(ledger_t *ledger) {
    mrcache_t *cache = ledger_open(ledger, NULL);
    OK(mrcache_set_log(MRCACHE_LOG_DEBUG, drop_message, NULL));
    for (int round = 0; round < 4; round++) {
        ledger->dereg_status = round == 3 ? -EIO : 0;
        CHECK(!munmap(cached_pages(cache, 1000), 1000 * PAGE));
        EVENTUALLY(ledger->deregs == ledger->regs);
    }
    return cache;
}

static void check_promise(long before) {
    long taken = address_space() - before;
    if (taken > PROMISED) FAIL("it takes %ld KiB", taken >> 10);
}

static void limit_to(rlim_t bytes) { CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes})); }

static void a_busy_cache(void) {
    static ledger_t ledger;
    long before = address_space();
    busy_cache(&ledger);
    check_promise(before);
}

static atomic_int is_in_callback, has_list_changed;

static void outlast_the_list(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    is_in_callback = 1;
    EVENTUALLY(has_list_changed);
}

static void a_cache_and_a_subscription(void) {
    static ledger_t ledger;
    long before = address_space();
    subscribed(NULL, SIZE_MAX, ignore_event);
    busy_cache(&ledger);
    /* The dispatch thread is the last to use an old list of subscribers, and must not free it. */
    subscribed(&ledger, 1, outlast_the_list);
    mrcache_report(&ledger, 1);
    EVENTUALLY(is_in_callback);
    mrcache_unsubscribe(subscribed(NULL, SIZE_MAX, ignore_event));
    has_list_changed = 1;
    OK(mrcache_wait_for_delivery());
    check_promise(before);
}

static int allocating_reg(void *context, const mrcache_request_t *request, void **key) {
    (void)context, (void)request;
    return (*key = malloc(64)) ? 0 : -ENOMEM;
}

static int freeing_dereg(void *deregs, void *key) {
    free(key);
    ++*(atomic_int *)deregs;
    return 0;
}

/* glibc would reserve 64 MiB for the background thread at its first `free`. */
static void a_cache_whose_registrar_frees_its_keys(void) {
    static atomic_int deregs;
    long before = address_space();
    mrcache_registrar_t registrar = {.reg = allocating_reg, .dereg = freeing_dereg};
    registrar.context = &deregs;
    mrcache_t *cache = opened(registrar, NULL);
    CHECK(!munmap(cached_pages(cache, 100), 100 * PAGE));
    EVENTUALLY(deregs == 100);
    check_promise(before);
}

static void caches_that_open_and_close_in_turn(void) {
    long before = address_space();
    for (int i = 0; i < 100; i++) {
        mrcache_t *cache = opened((mrcache_registrar_t){0}, NULL);
        CHECK(!munmap(cached_pages(cache, 10), 10 * PAGE));
        mrcache_close(cache);
    }
    check_promise(before);
}

static void a_cache_opens_and_caches_under_such_a_limit(void) {
    static ledger_t ledger;
    limit_to(address_space() + PROMISED + 1000 * PAGE);
    mrcache_t *cache = busy_cache(&ledger);
    char *pages = cached_pages(cache, 1);
    CHECK_EQ(key_of(cache, pages, PAGE), key_of(cache, pages, PAGE));
}

CASES(CASE(a_busy_cache), CASE(a_cache_and_a_subscription),
      CASE(a_cache_whose_registrar_frees_its_keys), CASE(caches_that_open_and_close_in_turn),
      CASE(a_cache_opens_and_caches_under_such_a_limit))
