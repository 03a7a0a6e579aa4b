/* Fails each allocation of a whole session in turn. A call may fail; none aborts or goes stale. */
#include "judge.h"
#include "ledger.h"
#include <sys/resource.h>
#include <sys/wait.h>

enum { SIZE = 1 << 16, FINISHED = 40, REFUSED_TO_OPEN, NEVER_FAILED, FOR_GOOD = 1 << 30 };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

/* The allocations with serial numbers in this range fail. */
static atomic_long serial, first_failure = -1, last_failure = -1;

static int fails(void) {
    long mine = serial++;
    return mine >= first_failure && mine <= last_failure && (errno = ENOMEM);
}

void *malloc(size_t size) { return fails() ? NULL : __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return fails() ? NULL : __libc_calloc(count, size); }
void *realloc(void *block, size_t size) { return fails() ? NULL : __libc_realloc(block, size); }
int posix_memalign(void **block, size_t align, size_t size) {
    return fails() || !(*block = __libc_memalign(align, size)) ? ENOMEM : 0;
}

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
    REFUSED(mrcache_acquire(cache, pages, SIZE_MAX, 0, &handle), MRCACHE_ERR_RANGE_WRAPS, "wrap");
    OK(mrcache_acquire_with(cache, pages, 1, 0, MRCACHE_ACQUIRE_UNCACHED, 0, &handle));
    OK(mrcache_revoke(handle));
    OK(mrcache_options(cache, text, sizeof text));
    CHECK_CONTAINS(text, "max_entries=2,");
    OK(mrcache_flush(cache));
}

static int session(const char *options, long first, long last) {
    char *pages = map_at(NULL, 3 * SIZE);
    pins_t *pins = pins_open();
    CHECK(pins);
    serial = 0;
    first_failure = first;
    last_failure = last;

    OK(mrcache_set_log(MRCACHE_LOG_DEBUG, read_message, NULL));
    mrcache_t *cache;
    int code = mrcache_open(pins_registrar(pins), options, &cache);
    if (code) {
        /* libc itself needs memory to start a thread. The next attempt must not suffer. */
        if (code != MRCACHE_ERR_SYSTEM && code != MRCACHE_ERR_MONITOR_UNAVAILABLE)
            FAIL("%s", mrcache_last_error());
        last_failure = -1;
        OK(mrcache_open(pins_registrar(pins), options, &cache));
    }
    mrcache_subscription_t *subscription;
    int subscribed = mrcache_subscribe(NULL, SIZE_MAX, hear, NULL, &subscription);
    CHECK(!subscribed || subscribed == MRCACHE_ERR_SYSTEM);
    use(cache, pins, pages);
    mrcache_unsubscribe(subscription);
    mrcache_close(cache);
    return serial <= first ? NEVER_FAILED : code ? REFUSED_TO_OPEN : FINISHED;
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
        finished += outcome == FINISHED;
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
    /* Far more bytes than the reserve has, so they must be reused. */
    for (int i = 0; i < 20000; i++) OK(mrcache_monitors(cache, text, sizeof text));
    mrcache_handle_t *handle;
    REFUSED(mrcache_acquire(cache, pages, SIZE, 0, &handle), MRCACHE_ERR_SYSTEM, "memory");
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}));
    CHECK(key_of(cache, pages, SIZE) == 1 && key_of(cache, pages, SIZE) == 1);
    mrcache_close(cache);
}

CASES(CASE(one_fails), CASE(one_fails_under_uffd), CASE(all_fail_from_one_on),
      CASE(all_fail_while_the_hooks_go_in), CASE(malloc_and_mmap_fail_together))
