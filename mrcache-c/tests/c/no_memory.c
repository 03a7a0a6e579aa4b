/* Fails each allocation of a whole session in turn. A call may fail; none aborts or goes stale. */
#include "failing_heap.h"
#include "judge.h"
#include "ledger.h"
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { SIZE = 1 << 16, FINISHED = 40, NEVER_FAILED };

/* The call succeeds, or says that memory was lacking and succeeds once there is some. */
#define RETRIED(call) \
    do { \
        int refusal = (call); \
        if (!refusal) break; \
        if (refusal != MRCACHE_ERR_SYSTEM && refusal != MRCACHE_ERR_MONITOR_UNAVAILABLE) \
            FAIL("%s gave %d: %s", #call, refusal, mrcache_last_error()); \
        CHECK(serial > first_failure && *mrcache_last_error()); \
        long shortage = atomic_exchange(&last_failure, -1); \
        OK(call); \
        last_failure = shortage; \
    } while (0)

static void hear(void *context, void *addr, size_t len, uint32_t cause) {
    (void)context, (void)addr, (void)len, (void)cause;
}

static void read_message(void *context, uint32_t level, const char *message) {
    (void)context;
    if (level == MRCACHE_LOG_ERROR) FAIL("%s", message);
}

static void use(mrcache_t *cache, pins_t *pins, char *pages) {
    for (int i = 0; i < 3; i++) {
        CHECK(is_fresh(cache, pins, pages, SIZE) && is_fresh(cache, pins, pages + 1, 2 * SIZE));
        CHECK(!madvise(pages, SIZE, MADV_DONTNEED));
    }
    mrcache_handle_t *handle;
    char text[200];
    CHECK_EQ(mrcache_acquire(cache, pages, SIZE_MAX, 0, &handle), MRCACHE_ERR_RANGE_WRAPS);
    CHECK(strstr(mrcache_last_error(), "wrap") || strstr(mrcache_last_error(), "no memory"));
    REFUSED(mrcache_acquire(cache, pages, SIZE, 64, &handle), MRCACHE_ERR_BAD_ACCESS, "0x40");
    OK(mrcache_acquire_with(cache, pages, 1, 0, MRCACHE_ACQUIRE_UNCACHED, 0, &handle));
    OK(mrcache_revoke(handle));
    OK(mrcache_options(cache, text, sizeof text));
    CHECK_CONTAINS(text, "max_entries=2,");
    RETRIED(mrcache_patchers(text, sizeof text));
    OK(mrcache_flush(cache));
}

static int reduce_alone(void *context, int64_t *values, size_t count) {
    return (void)context, (void)values, (void)count, 0;
}

static int gather_alone(void *context, const void *mine, size_t len, void *all) {
    return (void)context, memcpy(all, mine, len), 0;
}

static uint64_t seven(void *context, void *key) { return (void)context, (void)key, 7; }

static void use_a_window(mrcache_t *cache, char *pages) {
    mrcache_group_t alone = {sizeof alone, NULL, 0, 1, reduce_alone, gather_alone};
    mrcache_transport_t transport = {.struct_size = sizeof transport, .remote_key = seven,
                                     .flags = MRCACHE_TRANSPORT_PROCESS_READ, .capacity = 1};
    mrcache_window_t *window;
    uint64_t addr, key;
    RETRIED(mrcache_window_create_dynamic(cache, &alone, &transport, &window));
    RETRIED(mrcache_window_attach(window, pages, 8, MRCACHE_ACCESS_LOCAL_WRITE, 0));
    RETRIED(mrcache_window_resolve(window, 0, (uintptr_t)pages, 8, &addr, &key));
    CHECK(addr == (uintptr_t)pages && key == 7);
    CHECK_EQ(mrcache_window_agree(&alone, "no QP"), MRCACHE_ERR_WINDOW_RANK_FAILED);
    CHECK_EQ(mrcache_window_last_rank(), 0);
    OK(mrcache_window_free(&window, &alone));
}

static int session(const char *options, long first, long last) {
    char *pages = map_at(NULL, 3 * SIZE);
    pins_t *pins = pins_open();
    CHECK(pins);
    serial = 0;
    first_failure = first;
    last_failure = last;

    mrcache_t *cache;
    mrcache_subscription_t *subscription;
    RETRIED(mrcache_set_log(MRCACHE_LOG_DEBUG, read_message, NULL));
    RETRIED(mrcache_open(pins_registrar(pins), options, &cache));
    RETRIED(mrcache_subscribe(NULL, SIZE_MAX, hear, NULL, &subscription));
    use(cache, pins, pages);
    use_a_window(cache, pages);
    mrcache_unsubscribe(subscription);
    mrcache_close(cache);
    return serial <= first ? NEVER_FAILED : FINISHED;
}

static void in_turn(const char *options, long failures, int hooks_are_in) {
    static ledger_t ledger;
    if (hooks_are_in) mrcache_close(ledger_open(&ledger, NULL));
    long finished = 0;
    for (long first = 0;; first++) {
        pid_t child = fork();
        if (!child) exit(session(options, first, first + failures - 1));
        int status;
        CHECK_EQ(waitpid(child, &status, 0), child);
        int outcome = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
        if (outcome < FINISHED) FAIL("with allocation %ld failing, the status is %#x", first, status);
        if (outcome == NEVER_FAILED) break;
        finished++;
    }
    CHECK(finished > 20);
}

static void one_fails(void) { in_turn("max_entries=2", 1, 1); }
static void one_fails_under_uffd(void) { in_turn("max_entries=2,monitors=memhooks+uffd", 1, 1); }
static void all_fail_from_one_on(void) { in_turn("max_entries=2", FOR_GOOD, 1); }

static void all_fail_while_the_hooks_go_in(void) {
    in_turn("max_entries=2,background=off", FOR_GOOD, 0);
}

static void malloc_and_mmap_fail_together(void) {
    static ledger_t ledger;
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE), text[200];
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){0, RLIM_INFINITY}));
    first_failure = 0;
    last_failure = FOR_GOOD;
    OK(mrcache_monitors(cache, text, sizeof text));
    mrcache_subscription_t *subscription;
    REFUSED(mrcache_subscribe(NULL, 1, hear, NULL, &subscription), MRCACHE_ERR_SYSTEM, "cannot");
    CHECK_EQ(mrcache_last_errno(), ENOMEM);
    OK(mrcache_set_log(0, NULL, NULL));
    mrcache_handle_t *handle;
    REFUSED(mrcache_acquire(cache, pages, SIZE, 0, &handle), MRCACHE_ERR_SYSTEM, "memory");
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}));
    CHECK(key_of(cache, pages, SIZE) == 1 && key_of(cache, pages, SIZE) == 1);
    mrcache_close(cache);
}

static void *has_no_error(void *unused) {
    CHECK(!*mrcache_last_error());
    return unused;
}

static void a_shortage_on_one_thread_is_no_failure_of_another(void) {
    first_failure = 0;
    last_failure = FOR_GOOD;
    REFUSED(mrcache_flush(NULL), MRCACHE_ERR_NULL_ARGUMENT, "cache");
    last_failure = -1;
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, has_no_error, NULL) && !pthread_join(other, NULL));
}

CASES(CASE(a_shortage_on_one_thread_is_no_failure_of_another), CASE(one_fails),
      CASE(one_fails_under_uffd), CASE(all_fail_from_one_on),
      CASE(all_fail_while_the_hooks_go_in), CASE(malloc_and_mmap_fail_together))
