/* Once a registrar's exit handler has torn its device down, no thread of the library calls it. */
#include "scene.h"

enum { ENTRIES = 3000 };

static mrcache_t *cache;
static char *pages;
static atomic_int is_torn_down, begun, inside, wants_handler;

static void tear_down(void) {
    CHECK_EQ(inside, 0);
    is_torn_down = 1;
    munmap(pages, ENTRIES * PAGE); /* Later handlers free memory too. */
    usleep(100000);
}

static void driver(void) {
    CHECK(!is_torn_down);
    begun++;
    inside++;
    usleep(200);
    inside--;
}

static int reg(void *context, const mrcache_request_t *request, void **key) {
    if (atomic_exchange(&wants_handler, 0)) CHECK(!atexit(tear_down));
    return plain_reg(context, request, key);
}

static int dereg(void *context, void *key) {
    driver();
    return plain_dereg(context, key);
}

static void retired(void *context, void *key, const mrcache_request_t *request) {
    (void)context, (void)key, (void)request, driver();
}

static void open_cache(const char *options) {
    cache = opened((mrcache_registrar_t){.reg = reg, .dereg = dereg, .retired = retired}, options);
}

/* Leaves a backlog that is being worked on, and entries that the exit handler frees. */
static void free_half(void) {
    mrcache_report(pages, ENTRIES / 2 * PAGE);
    EVENTUALLY(begun);
}

static void use_and_free_half(void) { pages = cached_pages(cache, ENTRIES), free_half(); }

static void a_handler_from_before_the_opening(void) {
    CHECK(!atexit(tear_down));
    open_cache(NULL), use_and_free_half();
}

static void a_handler_from_after_the_opening(void) {
    open_cache(NULL);
    CHECK(!atexit(tear_down));
    use_and_free_half();
}

static void a_handler_from_the_first_registration(void) {
    wants_handler = 1;
    open_cache(NULL), use_and_free_half();
}

static void the_handler_of_a_second_caches_registrar(void) {
    cached_pages(opened((mrcache_registrar_t){0}, NULL), 1);
    a_handler_from_before_the_opening();
}

static void *use_and_exit(void *unused) {
    use_and_free_half();
    exit(0);
    return unused;
}

static void an_exit_from_another_thread(void) {
    CHECK(!atexit(tear_down));
    open_cache(NULL);
    join(spawn(use_and_exit, NULL));
}

static void an_exit_by_the_last_threads_end(void) {
    a_handler_from_before_the_opening();
    pthread_exit(NULL);
}

static void reclaiming_subscriber(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    OK(mrcache_reclaim(cache));
}

static void a_subscriber_that_reclaims(void) {
    CHECK(!atexit(tear_down));
    open_cache("background=off");
    pages = cached_pages(cache, ENTRIES);
    subscribed(pages, ENTRIES * PAGE, reclaiming_subscriber);
    free_half();
}

static int exiting_dereg(void *context, void *key) {
    exit(0);
    return plain_dereg(context, key);
}

static void an_exit_from_inside_dereg(void) {
    cache = opened((mrcache_registrar_t){.dereg = exiting_dereg}, NULL);
    CHECK(!munmap(cached_pages(cache, 10), 10 * PAGE));
    for (;;) pause();
}

static int stuck_dereg(void *context, void *key) {
    for (begun++;;) pause();
    return plain_dereg(context, key);
}

static void an_exit_goes_on_though_dereg_never_returns(void) {
    cache = opened((mrcache_registrar_t){.dereg = stuck_dereg}, NULL);
    use_and_free_half();
}

CASES(CASE(a_handler_from_before_the_opening), CASE(a_handler_from_after_the_opening),
      CASE(a_handler_from_the_first_registration), CASE(the_handler_of_a_second_caches_registrar),
      CASE(an_exit_from_another_thread), CASE(an_exit_by_the_last_threads_end),
      CASE(a_subscriber_that_reclaims), CASE(an_exit_from_inside_dereg),
      CASE(an_exit_goes_on_though_dereg_never_returns))
