/* Each function of the interface, used as intended. */
#include "ledger.h"
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

enum { SIZE = 1 << 16, WRITE = MRCACHE_ACCESS_LOCAL_WRITE };

static ledger_t ledger;

static mrcache_counters_t counters_of(mrcache_t *cache) {
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    OK(mrcache_counters(cache, &counters));
    CHECK_EQ(counters.struct_size, sizeof counters);
    return counters;
}

static mrcache_handle_info_t info_of(const mrcache_handle_t *handle) {
    mrcache_handle_info_t info = {.struct_size = sizeof info};
    OK(mrcache_handle_info(handle, &info));
    return info;
}

static void a_buffer_is_registered_once_until_its_pages_change(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE);
    CHECK_EQ(key_of(cache, pages + 1, SIZE - 2), 1);
    CHECK_EQ(key_of(cache, pages + 100, 100), 1);
    CHECK(ledger.last.addr == pages && ledger.last.len == SIZE && ledger.last.access == WRITE);
    CHECK(ledger.last.kind == MRCACHE_MEMORY_HOST && ledger.last.device == -1);
    CHECK(ledger.last.flags == 0 && ledger.last.dmabuf_fd == -1);
    CHECK_EQ(ledger.last.struct_size, sizeof ledger.last);

    map_at(pages, SIZE);
    CHECK_EQ(key_of(cache, pages, SIZE), 2);
    OK(mrcache_reclaim(cache));
    CHECK(ledger.retirements == 1 && ledger.deregs == 1 && ledger.last_retired.addr == pages);
    mrcache_counters_t counters = counters_of(cache);
    CHECK(counters.hits == 1 && counters.misses == 2 && counters.invalidations == 1);
    CHECK(counters.registrations == 1 && counters.pinned_bytes == SIZE);

    OK(mrcache_flush(cache));
    CHECK(ledger.deregs == 2 && ledger.destroys == 0);
    mrcache_close(cache);
    CHECK_EQ(ledger.destroys, 1);
}

static void each_right_reaches_the_registrar(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE);
    for (uint32_t access = 0; access < 2 * MRCACHE_ACCESS_REMOTE_ATOMIC; access++) {
        mrcache_handle_t *handle;
        OK(mrcache_acquire(cache, pages, SIZE, access, &handle));
        CHECK(ledger.last.access == access && info_of(handle).access == access);
        mrcache_release(handle);
    }
    mrcache_close(cache);
}

static void *release(void *handle) {
    mrcache_release(handle);
    return NULL;
}

static void handles_and_clones_outlive_their_cache(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE);
    mrcache_handle_t *handle, *clone;
    OK(mrcache_acquire(cache, pages + 8, SIZE - 8, WRITE, &handle));
    OK(mrcache_clone(handle, &clone));
    mrcache_handle_info_t info = info_of(clone);
    CHECK(info.addr == pages && info.len == SIZE && !info.uncached && !info.retired);
    CHECK(info.kind == MRCACHE_MEMORY_HOST && info.device == -1);

    mrcache_close(cache);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, release, handle) && !pthread_join(thread, NULL));
    CHECK(mrcache_key(clone) == (void *)1 && info_of(clone).retired);
    CHECK(ledger.deregs == 0 && ledger.destroys == 0);
    mrcache_release(clone);
    CHECK(ledger.deregs == 1 && ledger.destroys == 1);
}

static void an_uncached_registration_is_exact_and_can_be_revoked(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE), why[200];
    mrcache_handle_t *handle, *clone;
    OK(mrcache_acquire_with(cache, pages + 3, 5, 0, MRCACHE_ACQUIRE_UNCACHED, 0, &handle));
    CHECK(ledger.last.addr == pages + 3 && ledger.last.len == 5);
    CHECK_EQ(info_of(handle).uncached, MRCACHE_UNCACHED_REQUESTED);
    OK(mrcache_why_uncached(handle, why, sizeof why));
    CHECK_CONTAINS(why, "the caller asked");
    OK(mrcache_clone(handle, &clone));
    REFUSED(mrcache_revoke(clone), MRCACHE_ERR_STILL_HELD, "last handle");
    OK(mrcache_revoke(handle));
    CHECK_EQ(ledger.deregs, 1);

    ledger.dereg_status = -EBUSY;
    OK(mrcache_acquire_with(cache, pages, 5, 0, MRCACHE_ACQUIRE_UNCACHED, 0, &handle));
    REFUSED(mrcache_revoke(handle), MRCACHE_ERR_REGISTRAR_FAILED, "cannot be deregistered");
    CHECK_EQ(mrcache_last_errno(), EBUSY);
    mrcache_counters_t counters = counters_of(cache);
    CHECK(counters.uncached_requested == 2 && counters.failed_deregistrations == 1);
    mrcache_close(cache);
}

static void other_uncached_requests_say_why(void) {
    char *pages = map_at(NULL, 2 * SIZE), names[64];
    mrcache_t *blind = ledger_open(&ledger, "monitors=none");
    mrcache_t *small = ledger_open(&ledger, "max_bytes=64K");
    OK(mrcache_monitors(blind, names, sizeof names));
    CHECK(!strcmp(names, "none"));
    mrcache_handle_t *unwatched, *large;
    OK(mrcache_acquire(blind, pages, SIZE, 0, &unwatched));
    OK(mrcache_acquire(small, pages, 2 * SIZE, 0, &large));
    CHECK_EQ(info_of(unwatched).uncached, MRCACHE_UNCACHED_NO_MONITOR);
    CHECK_EQ(info_of(large).uncached, MRCACHE_UNCACHED_OVER_LIMIT);
    CHECK(counters_of(blind).uncached_no_monitor == 1 && counters_of(small).uncached_over_limit == 1);
    mrcache_release(unwatched), mrcache_release(large);
    mrcache_close(blind), mrcache_close(small);
}

static void a_report_reaches_every_cache_and_an_invalidation_only_one(void) {
    static ledger_t other;
    mrcache_t *first = ledger_open(&ledger, "monitors=manual,background=off");
    mrcache_t *second = ledger_open(&other, "monitors=manual,background=off");
    char *pages = map_at(NULL, SIZE);
    CHECK(key_of(first, pages, SIZE) == 1 && key_of(second, pages, SIZE) == 1);
    OK(mrcache_invalidate(first, NULL, SIZE_MAX));
    CHECK(key_of(first, pages, SIZE) == 2 && key_of(second, pages, SIZE) == 1);
    mrcache_report(pages + 1, 1);
    CHECK(key_of(first, pages, SIZE) == 3 && key_of(second, pages, SIZE) == 2);
    mrcache_close(first), mrcache_close(second);
}

static void options_override_the_environment(void) {
    char text[200];
    setenv("MRCACHE_MAX_ENTRIES", "7", 1), setenv("MRCACHE_MONITORS", "none", 1);
    mrcache_t *cache = ledger_open(&ledger, " Monitors = manual ");
    OK(mrcache_options(cache, text, sizeof text));
    CHECK_CONTAINS(text, "monitors=manual,max_entries=7,");
    mrcache_close(cache);
    mrcache_close(ledger_open(&ledger, text));
    cache = ledger_open(&ledger, NULL);
    OK(mrcache_monitors(cache, text, sizeof text));
    CHECK(!strcmp(text, "none"));
    mrcache_close(cache);
}

static void host_memory_is_classified_and_may_be_stated(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE);
    uint32_t kind;
    int32_t device;
    OK(mrcache_classify(pages, &kind, &device));
    CHECK(kind == MRCACHE_MEMORY_HOST && device == -1);
    mrcache_handle_t *handle;
    OK(mrcache_acquire_with(cache, pages, SIZE, WRITE, 0, MRCACHE_MEMORY_HOST, &handle));
    mrcache_release(handle);
    CHECK_EQ(key_of(cache, pages, SIZE), 1);
    REFUSED(mrcache_acquire_with(cache, pages, SIZE, 0, 0, MRCACHE_MEMORY_CUDA, &handle),
            MRCACHE_ERR_DEVICE, "");
    mrcache_close(cache);
}

static atomic_int causes_heard;

static void hear(void *context, void *addr, size_t len, uint32_t cause) {
    CHECK((char *)addr < (char *)context + SIZE && (char *)addr + len > (char *)context);
    causes_heard |= 1 << cause;
}

static void a_subscriber_hears_of_its_range_until_it_leaves(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, 2 * SIZE);
    key_of(cache, pages, SIZE);
    mrcache_subscription_t *subscription;
    OK(mrcache_subscribe(pages, SIZE, hear, pages, &subscription));
    mrcache_report(pages + SIZE, SIZE);
    OK(mrcache_wait_for_delivery());
    CHECK_EQ(causes_heard, 0);

    mrcache_report(pages, 1);
    CHECK(!madvise(pages, SIZE, MADV_DONTNEED) && !munmap(pages, SIZE));
    OK(mrcache_wait_for_delivery());
    int wanted = 1 << MRCACHE_CAUSE_FREED | 1 << MRCACHE_CAUSE_DISCARDED | 1 << MRCACHE_CAUSE_UNMAPPED;
    CHECK_EQ(causes_heard & wanted, wanted);

    mrcache_unsubscribe(subscription);
    causes_heard = 0;
    mrcache_report(pages, 1);
    OK(mrcache_wait_for_delivery());
    CHECK_EQ(causes_heard, 0);
    mrcache_close(cache);
}

static char journal[1 << 16];

static void record(void *context, uint32_t level, const char *message) {
    CHECK(context == journal);
    CHECK_EQ(mrcache_set_log(0, NULL, NULL), MRCACHE_ERR_BAD_ARGUMENT);
    sprintf(journal + strlen(journal), "%u %s\n", level, message);
}

static void the_log_gets_the_levels_that_it_asks_for(void) {
    char *pages = map_at(NULL, 3 * SIZE);
    OK(mrcache_set_log(MRCACHE_LOG_INFO, record, journal));
    mrcache_t *cache = ledger_open(&ledger, "monitors=manual,background=off");
    key_of(cache, pages, SIZE);
    CHECK_CONTAINS(journal, "3 the monitor is running; monitor: \"manual\"\n");
    CHECK(!strstr(journal, "miss"));

    OK(mrcache_set_log(MRCACHE_LOG_DEBUG, record, journal));
    key_of(cache, pages + SIZE, SIZE);
    CHECK_CONTAINS(journal, "4 miss; range: ");
    ledger.dereg_status = -EIO;
    REFUSED(mrcache_flush(cache), MRCACHE_ERR_REGISTRAR_FAILED, "Input/output error");
    CHECK_CONTAINS(journal, "2 a deregistration failed");

    OK(mrcache_set_log(0, NULL, NULL));
    *journal = 0;
    key_of(cache, pages, SIZE);
    mrcache_close(cache);
    CHECK_EQ(*journal, 0);
}

static void the_header_and_the_library_have_one_version(void) {
    char version[32];
    sprintf(version, "%d.%d.%d", MRCACHE_VERSION_MAJOR, MRCACHE_VERSION_MINOR, MRCACHE_VERSION_PATCH);
    CHECK(!strcmp(version, mrcache_version()));
}

CASES(CASE(a_buffer_is_registered_once_until_its_pages_change),
      CASE(each_right_reaches_the_registrar),
      CASE(handles_and_clones_outlive_their_cache),
      CASE(an_uncached_registration_is_exact_and_can_be_revoked),
      CASE(other_uncached_requests_say_why),
      CASE(a_report_reaches_every_cache_and_an_invalidation_only_one),
      CASE(options_override_the_environment),
      CASE(host_memory_is_classified_and_may_be_stated),
      CASE(a_subscriber_hears_of_its_range_until_it_leaves),
      CASE(the_log_gets_the_levels_that_it_asks_for),
      CASE(the_header_and_the_library_have_one_version))
