/* Two libraries have a cache each. The upper one holds its lock while it calls the lower one. */
#include "scene.h"
#include <sys/resource.h>

static pthread_mutex_t upper_lock = PTHREAD_MUTEX_INITIALIZER;
static mrcache_t *upper, *lower;
static char *uppers_pages;
static atomic_int upper_deregs;
static __thread int is_in_lower;

static int upper_dereg(void *context, void *key) {
    CHECK(!is_in_lower);
    pthread_mutex_lock(&upper_lock);
    upper_deregs++;
    pthread_mutex_unlock(&upper_lock);
    return plain_dereg(context, key);
}

static void upper_retired(void *context, void *key, const mrcache_request_t *request) {
    (void)context, (void)key, (void)request;
    CHECK(!is_in_lower);
}

/* The lock limit has room once the upper cache has unpinned something. */
static int limited_reg(void *context, const mrcache_request_t *request, void **key) {
    return upper_deregs ? plain_reg(context, request, key) : -ENOMEM;
}

static void open_both(const char *uppers_options, mrcache_registrar_t lowers_registrar) {
    mrcache_registrar_t registrar = {.dereg = upper_dereg, .retired = upper_retired};
    upper = opened(registrar, uppers_options), lower = opened(lowers_registrar, NULL);
    uppers_pages = cached_pages(upper, 64);
}

static int lower_acquires(void) {
    mrcache_handle_t *handle;
    is_in_lower = 1;
    int code = mrcache_acquire(lower, map_at(NULL, PAGE), PAGE, 0, &handle);
    mrcache_release(handle);
    is_in_lower = 0;
    return !code;
}

static void at_the_lock_limit_the_other_cache_unpins_on_its_own_thread(void) {
    open_both(NULL, (mrcache_registrar_t){.reg = limited_reg});
    EVENTUALLY(lower_acquires());
}

static void the_wait_for_that_is_bounded(void) {
    open_both(NULL, (mrcache_registrar_t){.reg = limited_reg});
    pthread_mutex_lock(&upper_lock);
    CHECK(!lower_acquires());
    pthread_mutex_unlock(&upper_lock);
    EVENTUALLY(lower_acquires());
}

static void a_cache_without_a_thread_unpins_in_its_own_next_call(void) {
    open_both("background=off", (mrcache_registrar_t){.reg = limited_reg});
    CHECK(!lower_acquires());
    OK(mrcache_reclaim(upper));
    CHECK(lower_acquires());
}

/* The default of `max_bytes` is half of the lock limit, for all caches together. */
static void the_shared_limit_runs_no_other_registrar(void) {
    CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){128 * PAGE, 128 * PAGE}));
    if (!geteuid()) CHECK(!setuid(65534));
    open_both(NULL, (mrcache_registrar_t){0});
    pthread_mutex_lock(&upper_lock);
    for (int i = 0; i < 200; i++) CHECK(lower_acquires());
    pthread_mutex_unlock(&upper_lock);
    EVENTUALLY(upper_deregs);
}

static void flushing_and_closing_leave_the_other_caches_backlog_alone(void) {
    open_both(NULL, (mrcache_registrar_t){0});
    pthread_mutex_lock(&upper_lock);
    CHECK(!munmap(uppers_pages, 64 * PAGE));
    CHECK(lower_acquires());
    is_in_lower = 1;
    OK(mrcache_reclaim(lower));
    OK(mrcache_flush(lower));
    mrcache_close(lower);
    pthread_mutex_unlock(&upper_lock);
    EVENTUALLY(upper_deregs == 64);
}

/* The lower library is an allocator here, and calls this from its free hook. */
static void giving_memory_back_runs_no_registrar_that_has_a_thread(void) {
    open_both(NULL, (mrcache_registrar_t){0});
    is_in_lower = 1;
    OK(mrcache_reclaim_freed(uppers_pages, 32 * PAGE));
    CHECK_EQ(upper_deregs, 32);
    pthread_mutex_lock(&upper_lock);
    REFUSED(mrcache_reclaim_freed(uppers_pages, 64 * PAGE), MRCACHE_ERR_STILL_HELD, "registrar");
    pthread_mutex_unlock(&upper_lock);
    EVENTUALLY(upper_deregs == 64);
}

CASES(CASE(at_the_lock_limit_the_other_cache_unpins_on_its_own_thread),
      CASE(the_wait_for_that_is_bounded),
      CASE(a_cache_without_a_thread_unpins_in_its_own_next_call),
      CASE(the_shared_limit_runs_no_other_registrar),
      CASE(flushing_and_closing_leave_the_other_caches_backlog_alone),
      CASE(giving_memory_back_runs_no_registrar_that_has_a_thread))
