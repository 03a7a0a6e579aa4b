/* The registered allocator. */
#define _GNU_SOURCE
#include "ledger.h"
#include <errno.h>
#include <pthread.h>

enum { MIB = 1 << 20 };

static ledger_t ledger;
static mrcache_t *cache;
static mrcache_allocator_t *allocator;

static void open_both(const char *options, size_t max_bytes) {
    cache = ledger_open(&ledger, options);
    OK(mrcache_allocator_open(cache, MRCACHE_ACCESS_REMOTE_READ, max_bytes, &allocator));
}

static mrcache_buffer_t *filled(size_t len) {
    mrcache_buffer_t *buffer;
    OK(mrcache_alloc(allocator, len, &buffer));
    memset(mrcache_buffer_addr(buffer), 7, len);
    return buffer;
}

static void buffers_share_a_registration_that_trimming_ends(void) {
    open_both("background=off", SIZE_MAX);
    mrcache_buffer_t *one = filled(100), *other = filled(100);
    char *addr = mrcache_buffer_addr(one);
    CHECK(addr != mrcache_buffer_addr(other));
    CHECK_EQ((intptr_t)mrcache_key(mrcache_buffer_handle(other)), 1);
    mrcache_handle_info_t info = {.struct_size = sizeof info};
    OK(mrcache_handle_info(mrcache_buffer_handle(one), &info));
    CHECK((char *)info.addr <= addr && addr + 100 <= (char *)info.addr + info.len);
    CHECK_EQ(info.len, 2 * MIB);
    CHECK_EQ(info.access, MRCACHE_ACCESS_REMOTE_READ);

    /* Code that has only the address finds the same registration. */
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, addr, 100, MRCACHE_ACCESS_REMOTE_READ, &handle));
    mrcache_release(handle);
    CHECK_EQ(ledger.regs, 1);

    mrcache_free(one);
    OK(mrcache_allocator_trim(allocator));
    CHECK_EQ(mrcache_allocator_reserved_bytes(allocator), 2 * MIB);
    mrcache_free(other);
    OK(mrcache_allocator_trim(allocator));
    CHECK_EQ(mrcache_allocator_reserved_bytes(allocator), 0);
    CHECK_EQ(ledger.deregs, 1);
}

static void *free_it(void *buffer) {
    mrcache_free(buffer);
    return NULL;
}

static void the_last_buffer_closes_what_was_closed_before_it(void) {
    open_both(NULL, 0);
    mrcache_buffer_t *buffer = filled(MIB);
    mrcache_close(cache);
    mrcache_allocator_close(allocator);
    CHECK_EQ(ledger.deregs, 0);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, free_it, buffer) && !pthread_join(thread, NULL));
    CHECK_EQ(ledger.destroys, 1);
}

static void bad_input_gets_a_code_and_a_text(void) {
    open_both(NULL, 4 * MIB);
    mrcache_buffer_t *kept = filled(3 * MIB), *buffer = kept;
    mrcache_allocator_t *other;
    REFUSED(mrcache_alloc(allocator, 2 * MIB, &buffer), MRCACHE_ERR_ALLOCATOR_FULL, "4194304");
    CHECK(!buffer && !mrcache_buffer_addr(buffer) && !mrcache_buffer_handle(buffer));
    REFUSED(mrcache_alloc(allocator, SIZE_MAX, &buffer), MRCACHE_ERR_ALLOCATOR_FULL, "max_bytes");
    REFUSED(mrcache_alloc(allocator, 0, &buffer), MRCACHE_ERR_ZERO_LENGTH, "zero");
    REFUSED(mrcache_alloc(NULL, 1, &buffer), MRCACHE_ERR_NULL_ARGUMENT, "allocator");
    REFUSED(mrcache_alloc(allocator, 1, NULL), MRCACHE_ERR_NULL_ARGUMENT, "buffer");
    REFUSED(mrcache_allocator_open(cache, 1 << 20, 0, &other), MRCACHE_ERR_BAD_ACCESS, "0x100000");
    REFUSED(mrcache_allocator_open(NULL, 0, 0, &other), MRCACHE_ERR_NULL_ARGUMENT, "cache");
    mrcache_free(NULL);
    mrcache_allocator_close(NULL);

    mrcache_free(kept);
    ledger.reg_status = -EIO;
    REFUSED(mrcache_alloc(allocator, 1, &buffer), MRCACHE_ERR_REGISTRAR_FAILED, "Input/output");
    ledger.reg_status = 0;
    mrcache_free(filled(4 * MIB));
}

CASES(CASE(buffers_share_a_registration_that_trimming_ends),
      CASE(the_last_buffer_closes_what_was_closed_before_it),
      CASE(bad_input_gets_a_code_and_a_text))
