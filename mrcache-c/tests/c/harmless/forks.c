/* What a fork leaves of the registrar's locks and of registered memory. */
#include "scene.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static mrcache_t *cache;
static atomic_int begun, deregs;
static char *array;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void give_lock(void) { pthread_mutex_unlock(&lock); }

static void driver(void) {
    begun++;
    take_lock();
    usleep(500);
    give_lock();
}

static int slow_dereg(void *context, void *key) {
    driver();
    deregs++;
    return plain_dereg(context, key);
}

static void slow_retired(void *context, void *key, const mrcache_request_t *request) {
    (void)context, (void)key, (void)request, driver();
}

static void slow_log(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message, driver();
}

static void use_with_the_lock_free(void) {
    CHECK(!pthread_mutex_trylock(&lock));
    give_lock();
    cached_pages(cache, 1);
    mrcache_close(cache);
}

static void fork_during_backlogs(void) {
    for (int round = 0; round < 10; round++) {
        char *pages = cached_pages(cache, 8);
        int before = begun;
        CHECK(!munmap(pages, 8 * PAGE));
        EVENTUALLY(begun > before);
        in_child(use_with_the_lock_free);
    }
}

static void a_child_inherits_no_lock_from_dereg(void) {
    cache = opened((mrcache_registrar_t){.dereg = slow_dereg}, NULL);
    fork_during_backlogs();
    EVENTUALLY(deregs == 80); /* The background thread goes on afterwards. */
    in_child(fork_during_backlogs); /* So it is for the child's own thread. */
}

static void a_child_inherits_no_lock_from_retired(void) {
    cache = opened((mrcache_registrar_t){.retired = slow_retired}, NULL);
    fork_during_backlogs();
}

static void a_child_inherits_no_lock_from_the_log(void) {
    cache = opened((mrcache_registrar_t){0}, NULL);
    OK(mrcache_set_log(MRCACHE_LOG_DEBUG, slow_log, NULL));
    fork_during_backlogs();
}

static void do_nothing(void) {}

static void a_registrar_that_declares_nothing_is_not_called_during_a_fork(void) {
    cache = opened((mrcache_registrar_t){.dereg = slow_dereg, .retired = slow_retired}, NULL);
    cached_pages(cache, 8);
    take_lock(), in_child(do_nothing), give_lock();
    CHECK_EQ(begun, 0);
}

static void a_fork_goes_on_though_it_holds_what_dereg_waits_for(void) {
    cache = opened((mrcache_registrar_t){.dereg = slow_dereg}, NULL);
    char *pages = cached_pages(cache, 8);
    take_lock();
    CHECK(!munmap(pages, 8 * PAGE));
    EVENTUALLY(begun);
    in_child(do_nothing);
    give_lock();
    EVENTUALLY(deregs == 8);
}

/* After `ibv_fork_init`, libibverbs keeps registered pages from a child in this way. */
static int hiding_reg(void *context, const mrcache_request_t *request, void **key) {
    CHECK(!madvise(request->addr, request->len, MADV_DONTFORK));
    return plain_reg(context, request, key);
}

static int hiding_dereg(void *context, void *key) {
    madvise(key, PAGE, MADV_DOFORK);
    return slow_dereg(context, key);
}

static int is_mapped(size_t page) { return !msync(array + page * PAGE, PAGE, MS_ASYNC); }

static void sees_all_but_the_held_page(void) {
    CHECK(!is_mapped(0));
    for (size_t page = 1; page < 20; page++) CHECK(is_mapped(page));
}

static void *hit_and_stay(void *hits) {
    for (int i = 0; i < 100; i++) key_of(cache, array + 5 * PAGE, PAGE);
    ++*(atomic_int *)hits;
    pause();
    return NULL;
}

static void unpinning_with(const char *options) {
    static atomic_int has_hit;
    mrcache_handle_t *held;
    /* The registrar's own handlers, which take its lock, come after the cache's. */
    CHECK(!pthread_atfork(take_lock, give_lock, give_lock));
    cache = opened((mrcache_registrar_t){.reg = hiding_reg, .dereg = hiding_dereg}, options);
    array = cached_pages(cache, 20);
    OK(mrcache_acquire(cache, array, PAGE, MRCACHE_ACCESS_LOCAL_WRITE, &held));
    spawn(hit_and_stay, &has_hit);
    EVENTUALLY(has_hit);
    OK(mrcache_invalidate(cache, array + 10 * PAGE, 10 * PAGE));
    in_child(sees_all_but_the_held_page);
    CHECK_EQ(deregs, 19);
    CHECK_EQ(mrcache_key(held), array);
    for (size_t page = 0; page < 20; page++) key_of(cache, array + page * PAGE, PAGE);
    in_child(sees_all_but_the_held_page);
}

static void unpinning_shows_a_child_all_that_is_not_held(void) { unpinning_with("fork=unpin"); }

static void unpinning_needs_no_background_thread(void) {
    unpinning_with("fork=unpin,background=off");
}

static void fork_a_worker(void) {
    array = cached_pages(cache, 20);
    mrcache_handle_t *held;
    OK(mrcache_acquire(cache, array, PAGE, MRCACHE_ACCESS_LOCAL_WRITE, &held));
    in_child(sees_all_but_the_held_page);
}

static void a_child_unpins_for_its_own_children(void) {
    cache = opened((mrcache_registrar_t){.reg = hiding_reg, .dereg = hiding_dereg}, "fork=unpin");
    fork_a_worker();
    in_child(fork_a_worker);
}

static int calling_dereg(void *context, void *key) {
    if (key != array) {
        mrcache_subscription_t *subscription = subscribed(array, 1, ignore_event);
        key_of(cache, array, PAGE);
        mrcache_report(array, 1);
        OK(mrcache_wait_for_delivery());
        mrcache_unsubscribe(subscription);
        mrcache_close(opened((mrcache_registrar_t){0}, NULL));
        deregs++;
    }
    return plain_dereg(context, key);
}

static void a_registrar_may_call_back_while_a_fork_unpins(void) {
    array = map_at(NULL, PAGE);
    cache = opened((mrcache_registrar_t){.dereg = calling_dereg}, "fork=unpin");
    for (int round = 1; round <= 3; round++) {
        cached_pages(cache, 10);
        in_child(do_nothing);
        CHECK_EQ(deregs, 10 * round);
    }
}

CASES(CASE(a_child_inherits_no_lock_from_dereg), CASE(a_child_inherits_no_lock_from_retired),
      CASE(a_child_inherits_no_lock_from_the_log),
      CASE(a_registrar_that_declares_nothing_is_not_called_during_a_fork),
      CASE(a_fork_goes_on_though_it_holds_what_dereg_waits_for),
      CASE(unpinning_shows_a_child_all_that_is_not_held),
      CASE(unpinning_needs_no_background_thread), CASE(a_child_unpins_for_its_own_children),
      CASE(a_registrar_may_call_back_while_a_fork_unpins))
