/* What a registrar declares, and what a request brings, reach the other side. */
#define _GNU_SOURCE
#include "ledger.h"
#include <errno.h>
#include <unistd.h>

enum { SIZE = 1 << 20, UNIT = 1 << 16 };

static ledger_t ledger;

static void the_defaults_follow_the_registrar(void) {
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    mrcache_t *cache;
    char options[256];
    OK(mrcache_open(&registrar, NULL, &cache));
    OK(mrcache_options(cache, options, sizeof options));
    CHECK_CONTAINS(options, "max_entries=16384");
    CHECK_CONTAINS(options, "rights=exact,fork=keep");

    registrar.most_registrations = 77;
    registrar.flags = MRCACHE_REGISTRAR_NESTED_RIGHTS | MRCACHE_REGISTRAR_UNPIN_AT_FORK;
    OK(mrcache_open(&registrar, NULL, &cache));
    OK(mrcache_options(cache, options, sizeof options));
    CHECK_CONTAINS(options, "max_entries=77");
    CHECK_CONTAINS(options, "rights=any,fork=unpin");

    registrar.flags = 1u << 30;
    REFUSED(mrcache_open(&registrar, NULL, &cache), MRCACHE_ERR_BAD_ARGUMENT, "MRCACHE_REGISTRAR_");
    registrar.flags = 0, registrar.alignment = 3000;
    REFUSED(mrcache_open(&registrar, NULL, &cache), MRCACHE_ERR_BAD_OPTION, "3000");
}

static void the_devices_limits_shape_each_registration(void) {
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    registrar.alignment = UNIT, registrar.largest_registration = 4 * UNIT;
    mrcache_t *cache;
    mrcache_handle_t *handle;
    OK(mrcache_open(&registrar, NULL, &cache));
    char *pages = map_at(NULL, SIZE), *aligned = pages + (-(uintptr_t)pages & (UNIT - 1));
    key_of(cache, aligned + 5000, 1);
    CHECK(ledger.last.addr == aligned && ledger.last.len == UNIT);
    REFUSED(mrcache_acquire(cache, pages, 4 * UNIT + 1, 0, &handle), MRCACHE_ERR_TOO_LARGE, "262145");
    CHECK_CONTAINS(mrcache_last_error(), "262144");
}

static void options_reach_the_registrar_and_bad_ones_are_named(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    char *pages = map_at(NULL, SIZE);
    int file = memfd_create("dma-buf", 0), evicted;
    CHECK(!ftruncate(file, 2 * SIZE));
    mrcache_handle_t *handle;
    mrcache_acquire_options_t options = {sizeof options, MRCACHE_ACQUIRE_DMABUF, 0, 9, &file, 77, file, 0};
    OK(mrcache_acquire_with_options(cache, pages + 1, 100, 0, &options, &handle));
    mrcache_request_t *asked = &ledger.last;
    CHECK(asked->addr == pages + 1 && asked->len == 100 && asked->tag == 9 && asked->argument == &file);
    CHECK(asked->flags & MRCACHE_REQUEST_DMABUF && asked->dmabuf_offset == 77);
    mrcache_release(handle);
    OK(mrcache_evict(cache, &evicted));
    asked = &ledger.last_retired;
    CHECK(evicted && asked->tag == 9 && !asked->argument && asked->dmabuf_fd == -1);

    CHECK(!close(file));
    REFUSED(mrcache_find(cache, pages, 1, 0, &options, &handle), MRCACHE_ERR_DEVICE, "dma-buf");
    CHECK_EQ(mrcache_last_errno(), EBADF);
    options.flags = 1u << 15;
    REFUSED(mrcache_find(cache, pages, 1, 0, &options, &handle), MRCACHE_ERR_BAD_ARGUMENT, "flags");
    options.struct_size = 8;
    REFUSED(mrcache_find(cache, pages, 1, 0, &options, &handle), MRCACHE_ERR_STRUCT_SIZE, "options");
    REFUSED(mrcache_find(cache, pages, 0, 0, NULL, &handle), MRCACHE_ERR_ZERO_LENGTH, "zero");
    REFUSED(mrcache_evict(cache, NULL), MRCACHE_ERR_NULL_ARGUMENT, "evicted");
    CHECK(!mrcache_canonical(NULL));
}

static void a_pool_serves_what_lies_inside_it_with_no_monitor(void) {
    ledger_t ledger = {0};
    mrcache_t *cache = ledger_open(&ledger, "monitors=none");
    char *memory = map_at(NULL, 1 << 20);
    mrcache_pool_t *pool;
    mrcache_handle_t *handle;
    OK(mrcache_register(cache, memory, 1 << 20, MRCACHE_ACCESS_LOCAL_WRITE, NULL, &pool));
    CHECK_EQ(key_of(cache, memory + 5000, 100), mrcache_key(mrcache_pool_handle(pool)));
    OK(mrcache_deregister(pool));
    CHECK(ledger.regs == 1 && ledger.deregs == 1);

    OK(mrcache_register(cache, memory, 1 << 20, MRCACHE_ACCESS_LOCAL_WRITE, NULL, &pool));
    OK(mrcache_find(cache, memory, 100, MRCACHE_ACCESS_LOCAL_WRITE, NULL, &handle));
    REFUSED(mrcache_deregister(pool), MRCACHE_ERR_STILL_HELD, "handles still hold the pool");
    mrcache_release(handle);
    REFUSED(mrcache_register(cache, memory, 0, 0, NULL, &pool), MRCACHE_ERR_ZERO_LENGTH, "zero");
    CHECK(!pool && !mrcache_pool_handle(pool) && !mrcache_deregister(pool));
    mrcache_close(cache);
    CHECK_EQ(ledger.destroys, 1);
}

static void exact_ranges_are_not_rounded_and_are_cached(void) {
    ledger_t ledger = {0};
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    mrcache_t *cache;
    char *buffer = map_at(NULL, 1 << 16) + 24;
    registrar.flags = MRCACHE_REGISTRAR_EXACT_RANGES;
    OK(mrcache_open(&registrar, NULL, &cache));
    CHECK(key_of(cache, buffer, 100) == 1 && key_of(cache, buffer, 100) == 1);
    CHECK(ledger.last.addr == buffer && ledger.last.len == 100);
}

CASES(CASE(a_pool_serves_what_lies_inside_it_with_no_monitor),
      CASE(exact_ranges_are_not_rounded_and_are_cached),
      CASE(the_defaults_follow_the_registrar), CASE(the_devices_limits_shape_each_registration),
      CASE(options_reach_the_registrar_and_bad_ones_are_named))
