/* Exits, forks and dying threads. */
#define _GNU_SOURCE
#include "judge.h"
#include "ledger.h"
#include <pthread.h>
#include <sys/wait.h>

enum { SIZE = 1 << 16, ROUNDS = 20 };

static ledger_t ledger;
static mrcache_t *cache;
static mrcache_handle_t *held;
static atomic_int laps;

static void in_child(void (*body)(void)) {
    pid_t child = fork();
    if (!child) body(), exit(0);
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}

static void *churn(void *unused) {
    for (char *pages = NULL;; laps++) key_of(cache, pages = map_at(pages, SIZE), SIZE);
    return unused;
}

static void ignore(void *context, void *addr, size_t len, uint32_t cause) {
    (void)context, (void)addr, (void)len, (void)cause;
}

static void get_busy(void) {
    mrcache_subscription_t *subscription;
    pthread_t thread;
    cache = ledger_open(&ledger, NULL);
    OK(mrcache_subscribe(NULL, SIZE_MAX, ignore, NULL, &subscription));
    OK(mrcache_acquire(cache, map_at(NULL, SIZE), SIZE, 0, &held));
    for (int i = 0; i < 2; i++) CHECK(!pthread_create(&thread, NULL, churn, NULL));
    while (laps < 20) usleep(100);
}

static void exiting_while_threads_use_an_open_cache(void) {
    for (int i = 0; i < ROUNDS; i++) in_child(get_busy);
}

static void close_at_exit(void) {
    char *pages = map_at(NULL, SIZE);
    CHECK_EQ(key_of(cache, pages, SIZE), 2);
    CHECK_EQ(key_of(cache, map_at(pages, SIZE), SIZE), 3);
    mrcache_close(cache);
    mrcache_release(held);
    CHECK_EQ(ledger.destroys, 1);
    mrcache_close(ledger_open(&ledger, NULL));
}

/* Added first, the handler runs after the library's own. */
static void using_and_closing_in_the_last_exit_handler(void) {
    CHECK(!atexit(close_at_exit));
    cache = ledger_open(&ledger, NULL);
    OK(mrcache_acquire(cache, map_at(NULL, SIZE), SIZE, 0, &held));
}

static void last_words(void *handle) {
    mrcache_release(handle);
    char *pages = map_at(NULL, SIZE);
    intptr_t key = key_of(cache, pages, SIZE);
    CHECK(key_of(cache, map_at(pages, SIZE), SIZE) > key);
    OK(mrcache_flush(cache));
    REFUSED(mrcache_flush(NULL), MRCACHE_ERR_NULL_ARGUMENT, "null");
}

static void *die_holding(void *key) {
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, map_at(NULL, SIZE), SIZE, 0, &handle));
    CHECK(!pthread_setspecific(*(pthread_key_t *)key, handle));
    return NULL;
}

static void using_the_cache_in_a_threads_destructor(void) {
    cache = ledger_open(&ledger, NULL);
    pthread_key_t key;
    pthread_t thread;
    CHECK(!pthread_key_create(&key, last_words));
    CHECK(!pthread_create(&thread, NULL, die_holding, &key) && !pthread_join(thread, NULL));
    CHECK(ledger.regs == 3 && ledger.deregs == 3);
    mrcache_close(cache);
}

static void use_what_was_inherited(void) {
    mrcache_handle_info_t info = {.struct_size = sizeof info};
    OK(mrcache_handle_info(held, &info));
    CHECK(info.retired);
    int regs = ledger.regs, deregs = ledger.deregs;
    mrcache_handle_t *own;
    OK(mrcache_acquire(cache, info.addr, SIZE, 0, &own));
    CHECK_EQ(mrcache_key(own), regs + 1);
    mrcache_release(own), mrcache_release(held);
    mrcache_close(cache);
    CHECK(ledger.deregs == deregs + 1 && ledger.destroys == 0);
}

static void forking_while_threads_use_the_cache(void) {
    get_busy();
    for (int i = 0; i < ROUNDS; i++) in_child(use_what_was_inherited);
}

static char *buffer;

static void pin_on_a_ring_of_its_own(void) {
    mrcache_handle_t *handle;
    REFUSED(mrcache_acquire(cache, buffer, SIZE, MRCACHE_ACCESS_LOCAL_WRITE, &handle),
            MRCACHE_ERR_REGISTRAR_FAILED, "Bad file descriptor");
    mrcache_close(cache);
    pins_t *pins;
    cache = judged_open(&pins, NULL);
    CHECK(is_fresh(cache, pins, buffer, SIZE));
    CHECK(is_fresh(cache, pins, map_at(buffer, SIZE), SIZE));
}

static void real_pins_are_fresh_on_both_sides_of_a_fork(void) {
    pins_t *pins;
    cache = judged_open(&pins, NULL);
    buffer = map_at(NULL, SIZE);
    CHECK(is_fresh(cache, pins, buffer, SIZE));
    in_child(pin_on_a_ring_of_its_own);
    CHECK(is_fresh(cache, pins, buffer, SIZE));
    CHECK(is_fresh(cache, pins, map_at(buffer, SIZE), SIZE));
    mrcache_close(cache);
}

CASES(CASE(exiting_while_threads_use_an_open_cache),
      CASE(using_and_closing_in_the_last_exit_handler),
      CASE(using_the_cache_in_a_threads_destructor), CASE(forking_while_threads_use_the_cache),
      CASE(real_pins_are_fresh_on_both_sides_of_a_fork))
