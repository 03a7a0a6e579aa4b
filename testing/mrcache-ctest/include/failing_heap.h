/* Takes the place of glibc's allocator, for the whole process, and fails on demand. */
#ifndef FAILING_HEAP_H
#define FAILING_HEAP_H

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { FOR_GOOD = 1 << 30 };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t), __libc_free(void *);

/* The allocations with serial numbers in this range fail. */
static atomic_long serial, first_failure = -1, last_failure = -1;

static int fails(void) {
    long mine = serial++;
    return mine >= first_failure && mine <= last_failure && (errno = ENOMEM);
}

/* A block that is freed straight after its allocation serves the thread's next `malloc`, if that is
 * for the same size, as it does in a real allocator. Subscribing relies on that. */
static __thread void *latest_block;
static __thread size_t latest_size, returned_size;

void *malloc(size_t size) {
    int is_spared = size && size == returned_size;
    returned_size = 0, latest_size = size;
    return latest_block = !is_spared && fails() ? NULL : __libc_malloc(size);
}

void free(void *block) {
    returned_size = block && block == latest_block ? latest_size : 0;
    latest_block = NULL;
    __libc_free(block);
}

void *calloc(size_t count, size_t size) { return fails() ? NULL : __libc_calloc(count, size); }
void *realloc(void *block, size_t size) { return fails() ? NULL : __libc_realloc(block, size); }
int posix_memalign(void **block, size_t align, size_t size) {
    return fails() || !(*block = __libc_memalign(align, size)) ? ENOMEM : 0;
}

#endif
