/* Bad input gets its own code and a text that names it, and the cache works on. */
#include "ledger.h"
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

enum { SIZE = 1 << 16 };

static ledger_t ledger;

#define NULL_REFUSED(call, name) REFUSED(call, MRCACHE_ERR_NULL_ARGUMENT, "`" name "` is null")

static void ignore_event(void *context, void *addr, size_t len, uint32_t cause) {
    (void)context, (void)addr, (void)len, (void)cause;
}

static void ignore_message(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message;
}

static void null_pointers(void) {
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    mrcache_t *cache = ledger_open(&ledger, NULL), *other = cache;
    char *pages = map_at(NULL, SIZE), text[64];
    mrcache_handle_t *held, *handle;
    OK(mrcache_acquire(cache, pages, SIZE, 0, &held));

    NULL_REFUSED(mrcache_open(NULL, NULL, &other), "registrar");
    CHECK(!other);
    NULL_REFUSED(mrcache_open(&registrar, NULL, NULL), "cache");
    registrar.dereg = NULL;
    NULL_REFUSED(mrcache_open(&registrar, NULL, &other), "registrar->dereg");
    registrar.reg = NULL;
    NULL_REFUSED(mrcache_open(&registrar, NULL, &other), "registrar->reg");

    handle = held;
    NULL_REFUSED(mrcache_acquire(NULL, pages, SIZE, 0, &handle), "cache");
    CHECK(!handle);
    NULL_REFUSED(mrcache_acquire(cache, pages, SIZE, 0, NULL), "handle");
    NULL_REFUSED(mrcache_acquire_with(NULL, pages, SIZE, 0, 0, 0, &handle), "cache");
    NULL_REFUSED(mrcache_acquire_with(cache, pages, SIZE, 0, 0, 0, NULL), "handle");
    NULL_REFUSED(mrcache_clone(NULL, &handle), "handle");
    NULL_REFUSED(mrcache_clone(held, NULL), "clone");
    NULL_REFUSED(mrcache_revoke(NULL), "handle");
    NULL_REFUSED(mrcache_flush(NULL), "cache");
    NULL_REFUSED(mrcache_reclaim(NULL), "cache");
    NULL_REFUSED(mrcache_invalidate(NULL, pages, SIZE), "cache");

    mrcache_handle_info_t info = {.struct_size = sizeof info};
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    NULL_REFUSED(mrcache_handle_info(NULL, &info), "handle");
    NULL_REFUSED(mrcache_handle_info(held, NULL), "info");
    NULL_REFUSED(mrcache_counters(NULL, &counters), "cache");
    NULL_REFUSED(mrcache_counters(cache, NULL), "counters");
    NULL_REFUSED(mrcache_why_uncached(NULL, text, sizeof text), "handle");
    NULL_REFUSED(mrcache_why_uncached(held, NULL, 1), "buffer");
    NULL_REFUSED(mrcache_monitors(NULL, text, sizeof text), "cache");
    NULL_REFUSED(mrcache_monitors(cache, NULL, 1), "buffer");
    NULL_REFUSED(mrcache_options(NULL, text, sizeof text), "cache");
    NULL_REFUSED(mrcache_options(cache, NULL, 1), "buffer");

    uint32_t kind;
    int32_t device;
    mrcache_subscription_t *subscription;
    NULL_REFUSED(mrcache_classify(pages, NULL, &device), "kind");
    NULL_REFUSED(mrcache_classify(pages, &kind, NULL), "device");
    NULL_REFUSED(mrcache_subscribe(pages, SIZE, NULL, NULL, &subscription), "callback");
    NULL_REFUSED(mrcache_subscribe(pages, SIZE, ignore_event, NULL, NULL), "subscription");

    CHECK(!mrcache_key(NULL));
    mrcache_release(NULL), mrcache_close(NULL), mrcache_unsubscribe(NULL), mrcache_report(NULL, 0);
    mrcache_release(held);
    mrcache_close(cache);
    CHECK(ledger.regs == 1 && ledger.destroys == 1);
}

/* The last `size` bytes before a page that cannot be touched. */
static void *at_the_edge(size_t size) {
    char *pages = map_at(NULL, 2 * SIZE);
    CHECK(!mprotect(pages + SIZE, SIZE, PROT_NONE));
    return pages + SIZE - size;
}

static void a_registrar_of_every_size(void) {
    mrcache_registrar_t whole = ledger_registrar(&ledger);
    char *pages = map_at(NULL, SIZE);
    mrcache_t *cache;
    for (whole.struct_size = 0; whole.struct_size <= sizeof whole + 16; whole.struct_size++) {
        size_t size = whole.struct_size, room = size ? (size + 7) / 8 * 8 : 8;
        void *cut = memcpy(at_the_edge(room), &whole, room < sizeof whole ? room : sizeof whole);
        if (size < offsetof(mrcache_registrar_t, destroy) || size % 8) {
            REFUSED(mrcache_open(cut, NULL, &cache), MRCACHE_ERR_STRUCT_SIZE, "struct_size");
            continue;
        }
        ledger.destroys = ledger.retirements = 0;
        OK(mrcache_open(cut, NULL, &cache));
        key_of(cache, pages, SIZE);
        mrcache_close(cache);
        CHECK_EQ(ledger.destroys, size > offsetof(mrcache_registrar_t, destroy));
        CHECK_EQ(ledger.retirements, size > offsetof(mrcache_registrar_t, retired));
        if (size > sizeof whole) {
            ((char *)cut)[size - 1] = 1;
            REFUSED(mrcache_open(cut, NULL, &cache), MRCACHE_ERR_STRUCT_SIZE, "does not know");
        }
    }
    whole.struct_size = SIZE_MAX - 7;
    REFUSED(mrcache_open(&whole, NULL, &cache), MRCACHE_ERR_STRUCT_SIZE, "no version");
}

static void results_of_the_wrong_size(void) {
    mrcache_t *cache = ledger_open(&ledger, "monitors=manual");
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, map_at(NULL, SIZE), SIZE, 0, &handle));
    mrcache_handle_info_t info = {.struct_size = sizeof info - 8};
    REFUSED(mrcache_handle_info(handle, &info), MRCACHE_ERR_STRUCT_SIZE, "too short");
    CHECK(!info.addr);

    struct {
        mrcache_counters_t known;
        uint64_t later;
    } newer = {.later = 1};
    REFUSED(mrcache_counters(cache, &newer.known), MRCACHE_ERR_STRUCT_SIZE, "too short");
    newer.known.struct_size = sizeof newer;
    REFUSED(mrcache_counters(cache, &newer.known), MRCACHE_ERR_STRUCT_SIZE, "does not know");
    newer.later = 0;
    OK(mrcache_counters(cache, &newer.known));
    CHECK(newer.known.misses == 1 && newer.known.struct_size == sizeof newer && !newer.later);

    char *text = at_the_edge(6);
    REFUSED(mrcache_monitors(cache, text + 6, 0), MRCACHE_ERR_TRUNCATED, "needs 7 bytes");
    REFUSED(mrcache_monitors(cache, text, 6), MRCACHE_ERR_TRUNCATED, "needs 7 bytes");
    CHECK(!strcmp(text, "manua"));
    OK(mrcache_monitors(cache, text - 1, 7));
    mrcache_release(handle);
    mrcache_close(cache);
}

static void unknown_bits_and_numbers(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE);
    mrcache_handle_t *handle;
    key_of(cache, pages, SIZE);
    for (uint32_t bit = 16; bit; bit <<= 1) {
        REFUSED(mrcache_acquire(cache, pages, SIZE, bit | 1, &handle), MRCACHE_ERR_BAD_ACCESS, "bit");
        REFUSED(mrcache_acquire_with(cache, pages, SIZE, bit, 0, 0, &handle), MRCACHE_ERR_BAD_ACCESS,
                "MRCACHE_ACCESS_");
    }
    REFUSED(mrcache_acquire_with(cache, pages, SIZE, 0, 3, 0, &handle), MRCACHE_ERR_BAD_ARGUMENT,
            "flags 0x3");
    REFUSED(mrcache_acquire_with(cache, pages, SIZE, 0, 0, 99, &handle), MRCACHE_ERR_BAD_ARGUMENT,
            "kind 99");
    REFUSED(mrcache_set_log(9, ignore_message, NULL), MRCACHE_ERR_BAD_ARGUMENT, "level 9");
    CHECK_CONTAINS(mrcache_strerror(INT_MIN), "unknown");
    CHECK_EQ(key_of(cache, pages, SIZE), 1);
    mrcache_close(cache);
}

static void bad_options(void) {
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    mrcache_t *cache;
#define BAD(options, part) REFUSED(mrcache_open(&registrar, options, &cache), MRCACHE_ERR_BAD_OPTION, part)
    BAD("max_bytes=4\xff", "not UTF-8 from byte 11");
    BAD("colour=red", "unknown option `colour`");
    BAD("max_bytes=lots", "`lots`");
    char *huge = calloc(1, (8 << 20) + 1);
    BAD(memset(huge, ',', 8 << 20), "longer than 4096 bytes");
    huge[4096] = 0;
    setenv("MRCACHE_STRICT", "\xff", 1);
    BAD(NULL, "MRCACHE_STRICT");
    unsetenv("MRCACHE_STRICT");
    CHECK_EQ(ledger.destroys, 0);
    mrcache_close(ledger_open(&ledger, huge));
    mrcache_close(ledger_open(&ledger, ""));
    free(huge);
}

static void bad_ranges(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, 3 * SIZE);
    mrcache_handle_t *handle;
    REFUSED(mrcache_acquire(cache, pages, 0, 0, &handle), MRCACHE_ERR_ZERO_LENGTH, "zero");
    REFUSED(mrcache_acquire(cache, pages, SIZE_MAX, 0, &handle), MRCACHE_ERR_RANGE_WRAPS, "wrap");
    REFUSED(mrcache_acquire(cache, NULL, 1, 0, &handle), MRCACHE_ERR_NULL_ADDRESS, "null");
    ledger.reg_status = -EFAULT;
    CHECK(!mprotect(pages, SIZE, PROT_READ));
    REFUSED(mrcache_acquire(cache, pages, SIZE, MRCACHE_ACCESS_LOCAL_WRITE, &handle),
            MRCACHE_ERR_PROTECTED, "read-only");
    CHECK(!munmap(pages + SIZE, SIZE));
    REFUSED(mrcache_acquire(cache, pages + SIZE, SIZE, 0, &handle), MRCACHE_ERR_UNMAPPED, "mapped");
    CHECK_EQ(mrcache_last_errno(), EFAULT);
    mrcache_close(cache);
}

static void *fail_elsewhere(void *unused) {
    CHECK(!*mrcache_last_error() && !mrcache_last_errno());
    NULL_REFUSED(mrcache_flush(NULL), "cache");
    return unused;
}

static void a_registrars_errno_reaches_the_calling_thread(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE);
    mrcache_handle_t *handle;
    const int cases[][3] = {{-ENOSPC, ENOSPC, MRCACHE_ERR_REGISTRAR_FULL},
                            {INT_MIN, INT_MAX, MRCACHE_ERR_REGISTRAR_FAILED},
                            {EINVAL, EINVAL, MRCACHE_ERR_REGISTRAR_FAILED},
                            {-EIO, EIO, MRCACHE_ERR_REGISTRAR_FAILED}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        ledger.reg_status = cases[i][0];
        REFUSED(mrcache_acquire(cache, pages, SIZE, 0, &handle), cases[i][2], "65536 bytes at 0x");
        CHECK_EQ(mrcache_last_errno(), cases[i][1]);
    }
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    ledger.reg_status = 0;
    CHECK_EQ(key_of(cache, pages, SIZE), 1);
    CHECK_CONTAINS(mrcache_last_error(), "Input/output error");
    CHECK_EQ(mrcache_last_errno(), EIO);
    NULL_REFUSED(mrcache_flush(NULL), "cache");
    CHECK_EQ(mrcache_last_errno(), 0);
    mrcache_close(cache);
}

static void the_lock_limit_is_named(void) {
    CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){SIZE, SIZE}));
    CHECK(geteuid() || !setuid(65534));
    mrcache_t *cache = ledger_open(&ledger, "monitors=manual");
    mrcache_handle_t *handle;
    ledger.reg_status = -ENOMEM;
    REFUSED(mrcache_acquire(cache, map_at(NULL, SIZE), SIZE, 0, &handle), MRCACHE_ERR_LOCK_LIMIT,
            "RLIMIT_MEMLOCK of 65536 bytes");
    mrcache_close(cache);
}

CASES(CASE(null_pointers), CASE(a_registrar_of_every_size), CASE(results_of_the_wrong_size),
      CASE(unknown_bits_and_numbers), CASE(bad_options), CASE(bad_ranges),
      CASE(a_registrars_errno_reaches_the_calling_thread), CASE(the_lock_limit_is_named))
