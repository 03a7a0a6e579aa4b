/* A process ends with the program's last thread, whichever of the library's are running. */
#include "scene.h"
#include <sched.h>
#include <sys/syscall.h>

enum { BY_EXIT_HANDLER = 42 };

static ledger_t ledger;
static mrcache_t *cache;
static mrcache_handle_t *held;
static mrcache_subscription_t *subscription;
static atomic_int is_work_done;

static void start_everything(void) {
    cache = ledger_open(&ledger, NULL);
    subscription = subscribed(NULL, SIZE_MAX, ignore_event);
    OK(mrcache_acquire(cache, map_at(NULL, PAGE), PAGE, 0, &held));
    CHECK(!munmap(cached_pages(cache, 4), 4 * PAGE));
    EVENTUALLY(ledger.deregs == 4);
}

static void end_everything(void) {
    mrcache_release(held);
    mrcache_unsubscribe(subscription);
    mrcache_close(cache);
}

static void exit_handler(void) { _exit(is_work_done ? BY_EXIT_HANDLER : 1); }

/* The child's main thread runs `body` and then ends. The exit handlers must run, and not early. */
static void ends_by_itself(void (*body)(void)) {
    pid_t child = fork();
    if (!child) {
        CHECK(!atexit(exit_handler));
        body();
        pthread_exit(NULL);
    }
    CHECK_EQ(status_of(child), BY_EXIT_HANDLER << 8);
}

static void leave_open(void) { start_everything(), is_work_done = 1; }
static void with_a_cache_and_a_subscription_open(void) { ends_by_itself(leave_open); }

static void open_and_close(void) {
    for (int i = 0; i < 20; i++) mrcache_close(opened((mrcache_registrar_t){0}, NULL));
    start_everything(), end_everything(), is_work_done = 1;
}
static void after_many_caches_have_closed(void) { ends_by_itself(open_and_close); }

static void *outlive_main(void *main_thread) {
    join((pthread_t)main_thread);
    start_everything();
    mrcache_close(opened((mrcache_registrar_t){0}, NULL));
    usleep(50000);
    char *pages = map_at(NULL, PAGE);
    intptr_t key = key_of(cache, pages, PAGE);
    CHECK(key_of(cache, map_at(pages, PAGE), PAGE) > key);
    is_work_done = 1;
    return NULL;
}
static void hand_over(void) { spawn(outlive_main, (void *)pthread_self()); }
static void when_a_worker_opens_the_cache_after_main_has_ended(void) { ends_by_itself(hand_over); }

static void use_inherited(void) {
    key_of(cache, map_at(NULL, PAGE), PAGE);
    OK(mrcache_wait_for_delivery());
    is_work_done = 1;
}
static void in_a_forked_child(void) { start_everything(), ends_by_itself(use_inherited); }

static void close_in_exit_handler(void) { end_everything(), is_work_done = ledger.destroys; }

static void leave_to_exit_handler(void) {
    CHECK(!atexit(close_in_exit_handler));
    start_everything();
}

static void when_an_exit_handler_closes(void) { ends_by_itself(leave_to_exit_handler); }

/* A bare `clone` runs no fork handler, and leaves libc's records of threads as they were. */
static void after_bare_clone(void (*body)(void)) {
    pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (!child) body(), exit(0);
    CHECK_EQ(status_of(child), 0);
}

static void close_inherited(void) {
    int deregs = ledger.deregs;
    end_everything();
    CHECK_EQ(ledger.deregs, deregs);
}

static void use_and_close_inherited(void) {
    char *pages = map_at(NULL, PAGE);
    intptr_t key = key_of(cache, pages, PAGE);
    CHECK(key_of(cache, map_at(pages, PAGE), PAGE) > key);
    OK(mrcache_flush(cache));
    OK(mrcache_wait_for_delivery());
    end_everything();
}

static void do_nothing(void) {}
static void end_this_thread(void) { pthread_exit(NULL); }

static void closing_and_exiting_in_the_child_of_a_bare_clone(void) {
    start_everything();
    OK(mrcache_wait_for_delivery());
    after_bare_clone(do_nothing);
    after_bare_clone(end_this_thread);
    after_bare_clone(close_inherited);
    after_bare_clone(use_and_close_inherited);
    end_everything();
    CHECK_EQ(ledger.destroys, 1);
}

static atomic_int *has_outlived;

static void *outlive_the_first_thread(void *unused) {
    usleep(300000);
    *has_outlived = 1;
    return unused;
}

static int use_and_return(void *has_second_thread) {
    if (!cache) start_everything();
    use_inherited();
    if (has_second_thread) spawn(outlive_the_first_thread, NULL);
    return 7;
}

static int status_of_clone(int has_second_thread) {
    char *stack = map_at(NULL, 1 << 20);
    return status_of(clone(use_and_return, stack + (1 << 20), SIGCHLD, (void *)(intptr_t)has_second_thread));
}

/* libc then ends only that thread, and with no regard to its count of threads. */
static void when_the_function_of_a_bare_clone_returns(void) {
    has_outlived = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK_EQ(status_of_clone(0), 7 << 8);
    start_everything();
    OK(mrcache_flush(cache));
    OK(mrcache_wait_for_delivery());
    usleep(50000); /* No thread may be inside the allocator. */
    CHECK_EQ(status_of_clone(0), 7 << 8);
    CHECK(WIFEXITED(status_of_clone(1)) && *has_outlived);
}

static atomic_int stuck;

static int stuck_dereg(void *context, void *key) {
    for (stuck++;;) pause();
    return plain_dereg(context, key);
}

static void stuck_subscriber(void *context, void *addr, size_t len, uint32_t cause) {
    for (stuck++;;) pause();
    ignore_event(context, addr, len, cause);
}

static void a_bare_clone_waits_for_none_of_its_parents_callbacks(void) {
    cache = opened((mrcache_registrar_t){.dereg = stuck_dereg}, NULL);
    char *pages = cached_pages(cache, 4);
    subscription = subscribed(pages, PAGE, stuck_subscriber);
    CHECK(!munmap(pages, 4 * PAGE));
    EVENTUALLY(stuck == 2);
    after_bare_clone(end_everything);
    _exit(0);
}

CASES(CASE(with_a_cache_and_a_subscription_open), CASE(after_many_caches_have_closed),
      CASE(when_a_worker_opens_the_cache_after_main_has_ended), CASE(in_a_forked_child),
      CASE(when_an_exit_handler_closes), CASE(closing_and_exiting_in_the_child_of_a_bare_clone),
      CASE(when_the_function_of_a_bare_clone_returns),
      CASE(a_bare_clone_waits_for_none_of_its_parents_callbacks))
