/* Built with ThreadSanitizer. The plain data here is ordered only by what the header promises. */
#include "scene.h"
#include <sys/syscall.h>

enum { THREADS = 3, BUFFERS = 16 };

typedef struct {
    size_t len;
    int is_retired;
} record_t;

static atomic_int reports;
static mrcache_t *cache;
static char *buffers;
/* Relaxed, so that counting orders nothing. */
static int regs, deregs;
#define BUMP(counter) __atomic_add_fetch(&(counter), 1, __ATOMIC_RELAXED)
#define PEEK(counter) __atomic_load_n(&(counter), __ATOMIC_RELAXED)

void __tsan_on_report(void *report) { (void)report, reports++; }
const char *__tsan_default_options(void) { return "atexit_sleep_ms=0"; }

static int reg(void *context, const mrcache_request_t *request, void **key) {
    record_t *record = *key = malloc(sizeof *record);
    *record = (record_t){request->len + *(int *)context, 0};
    BUMP(regs);
    return 0;
}

static void retired(void *context, void *key, const mrcache_request_t *request) {
    (void)context, (void)request;
    ((record_t *)key)->is_retired = 1;
}

static int dereg(void *context, void *key) {
    CHECK(((record_t *)key)->is_retired >= *(int *)context);
    free(key);
    BUMP(deregs);
    return 0;
}

static void open_cache(const char *options) {
    buffers = map_at(NULL, BUFFERS * PAGE);
    mrcache_registrar_t registrar = {.reg = reg, .dereg = dereg, .retired = retired};
    registrar.context = calloc(1, sizeof(int)), registrar.destroy = free;
    cache = opened(registrar, options);
}

static mrcache_handle_t *read_key(size_t buffer) {
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, buffers + buffer % BUFFERS * PAGE, PAGE, 0, &handle));
    CHECK(((record_t *)mrcache_key(handle))->len >= PAGE);
    return handle;
}

static void *traffic(void *unused) {
    char text[256];
    for (int i = 0; i < 2000; i++) {
        mrcache_release(read_key(i * 7));
        if (i % 50 == 0) CHECK(!madvise(buffers + i % BUFFERS * PAGE, PAGE, MADV_DONTNEED));
        if (i % 700 == 0) OK(mrcache_flush(cache));
        if (i % 300 == 0) OK(mrcache_options(cache, text, sizeof text));
    }
    return unused;
}

static void run_traffic(const char *options) {
    pthread_t threads[THREADS];
    open_cache(options);
    for (int i = 0; i < THREADS; i++) threads[i] = spawn(traffic, NULL);
    for (int i = 0; i < THREADS; i++) join(threads[i]);
    CHECK(!munmap(buffers, BUFFERS * PAGE));
    if (!strstr(options, "background=off")) EVENTUALLY(PEEK(deregs) == PEEK(regs));
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    OK(mrcache_counters(cache, &counters));
    CHECK(counters.hits || strstr(options, "max_entries"));
    mrcache_close(cache);
}

static void threads_that_share_evict_and_retire_keys(void) {
    run_traffic("");
    run_traffic("max_entries=4");
    run_traffic("max_entries=4,background=off");
}

static int has_key, is_closed;

static void *release_after_closing(void *unused) {
    mrcache_handle_t *handle = read_key(0);
    BUMP(has_key);
    EVENTUALLY(PEEK(is_closed));
    mrcache_release(handle);
    return unused;
}

static void the_last_release_destroys_on_another_thread(void) {
    open_cache(NULL);
    pthread_t thread = spawn(release_after_closing, NULL);
    EVENTUALLY(PEEK(has_key));
    mrcache_release(read_key(1));
    mrcache_close(cache);
    BUMP(is_closed);
    join(thread);
}

static int plain_deregs;

static int counting_dereg(void *context, void *key) {
    plain_deregs++;
    BUMP(deregs);
    return plain_dereg(context, key);
}

static void flushing_comes_after_the_background_threads_work(void) {
    cache = opened((mrcache_registrar_t){.dereg = counting_dereg}, NULL);
    CHECK(!munmap(cached_pages(cache, 1), PAGE));
    EVENTUALLY(PEEK(deregs));
    OK(mrcache_flush(cache));
    CHECK_EQ(plain_deregs, 1);
}

static void count_event(void *count, void *addr, size_t len, uint32_t cause) {
    ignore_event(count, addr, len, cause);
    ++*(int *)count;
}

static void subscribers_share_plain_data(void) {
    for (int i = 0; i < 50; i++) {
        mrcache_subscription_t *subscription;
        int *count = malloc(sizeof *count);
        *count = 0;
        OK(mrcache_subscribe(count, 1, count_event, count, &subscription));
        /* The last round's report may still be queued, and `malloc` may have reused its address. */
        OK(mrcache_wait_for_delivery());
        int before = *count;
        mrcache_report(count, 1);
        OK(mrcache_wait_for_delivery());
        CHECK_EQ(*count, before + 1);
        *count = 7;
        mrcache_report(count, 1);
        usleep(i % 2 * 1000);
        mrcache_unsubscribe(subscription);
        free(count);
    }
}

static int messages;

static void read_context(void *context, uint32_t level, const char *message) {
    CHECK(*(uint32_t *)context >= level && message);
    BUMP(messages);
}

static void the_log_callback_is_replaced_while_threads_log(void) {
    open_cache("max_entries=4");
    pthread_t thread = spawn(traffic, NULL);
    for (int i = 0; i < 50; i++) {
        uint32_t *level = malloc(sizeof *level);
        OK(mrcache_set_log(*level = MRCACHE_LOG_DEBUG, read_context, level));
        mrcache_release(read_key(i));
        usleep(100);
        OK(mrcache_set_log(0, NULL, NULL));
        free(level);
    }
    join(thread);
    CHECK(PEEK(messages));
}

static int racing_reg(void *context, const mrcache_request_t *request, void **key) {
    plain_deregs++;
    BUMP(regs);
    return plain_reg(context, request, key);
}

static void *miss(void *page) {
    key_of(cache, page, PAGE);
    return NULL;
}

/* The library must not hide the race of a registrar that forgets its lock. */
static void a_real_race_is_still_reported(void) {
    cache = opened((mrcache_registrar_t){.reg = racing_reg}, NULL);
    CHECK(freopen("/dev/null", "w", stderr));
    char *pages = map_at(NULL, 2 * PAGE);
    spawn(miss, pages);
    EVENTUALLY(PEEK(regs));
    miss(pages + PAGE);
    syscall(SYS_exit_group, !reports); /* `_exit` would give the sanitizer's own code. */
}

CASES(CASE(threads_that_share_evict_and_retire_keys),
      CASE(the_last_release_destroys_on_another_thread),
      CASE(flushing_comes_after_the_background_threads_work), CASE(subscribers_share_plain_data),
      CASE(the_log_callback_is_replaced_while_threads_log), CASE(a_real_race_is_still_reported))
