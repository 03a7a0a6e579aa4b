/* An open cache takes little of a batch job's `ulimit -v`. The arenas that glibc reserves for
   threads are left out: it does without them when there is no room. */
#include "scene.h"
#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>

enum { MIB = 1 << 20, PROMISED = 16 * MIB };

static long address_space(void) {
    char text[64] = {0};
    int file = open("/proc/self/statm", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0 && !close(file));
    return atol(text) * PAGE;
}

static long start_counting(void) {
    CHECK(mallopt(M_ARENA_MAX, 1));
    return address_space();
}

static void drop_message(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message;
}

/* The background thread deregisters, fails to, and logs. */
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
    long before = start_counting();
    busy_cache(&ledger);
    check_promise(before);
}

static void a_cache_and_a_subscription(void) {
    static ledger_t ledger;
    long before = start_counting();
    subscribed(NULL, SIZE_MAX, ignore_event);
    busy_cache(&ledger);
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

/* glibc tries to reserve 64 MiB for the background thread at its first `free`. */
static void a_registrar_frees_its_keys_under_such_a_limit(void) {
    static atomic_int deregs;
    limit_to(address_space() + PROMISED + 100 * PAGE);
    mrcache_registrar_t registrar = {.reg = allocating_reg, .dereg = freeing_dereg};
    registrar.context = &deregs;
    mrcache_t *cache = opened(registrar, NULL);
    CHECK(!munmap(cached_pages(cache, 100), 100 * PAGE));
    EVENTUALLY(deregs == 100);
}

static void caches_that_open_and_close_in_turn(void) {
    long before = start_counting();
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

enum { TIB_BITS = 40 };

static int can_reserve(uintptr_t tib) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    void *start = (void *)(tib << TIB_BITS);
    size_t len = (size_t)1 << TIB_BITS;
    return mmap(start, len, PROT_NONE, flags, -1, 0) == start && !munmap(start, len);
}

/* Such a program chooses a place far from those that the kernel does. */
static void a_program_may_put_a_heap_at_a_fixed_address_afterwards(void) {
    static ledger_t ledger;
    long kernels = (uintptr_t)map_at(NULL, PAGE) >> TIB_BITS, was_free[127], count = 0;
    for (long tib = 0; tib < 127; tib++) was_free[tib] = labs(tib - kernels) > 1 && can_reserve(tib);
    busy_cache(&ledger);
    for (long tib = 0; tib < 127; tib++)
        if (was_free[tib]) count++, CHECK(can_reserve(tib));
    CHECK(count > 100);
}

CASES(CASE(a_program_may_put_a_heap_at_a_fixed_address_afterwards),
      CASE(a_busy_cache), CASE(a_cache_and_a_subscription),
      CASE(a_registrar_frees_its_keys_under_such_a_limit), CASE(caches_that_open_and_close_in_turn),
      CASE(a_cache_opens_and_caches_under_such_a_limit))
