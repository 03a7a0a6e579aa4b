/* A signal handler jumps out of a memory call after every few of its instructions in turn, which
 * x86's trap flag arranges. Real pins say whether the cache is fresh afterwards. */
#include "scene.h"

#include "judge.h"
#include <setjmp.h>

enum { PAGES = 2, TRAP_FLAG = 0x100 };
#define SIZE (PAGES * PAGE)

static mrcache_t *cache;
static pins_t *pins;
static char *buffer;
static atomic_int heard;
static sigjmp_buf before_call;
static volatile int steps_left;

static void step(int signal) {
    (void)signal;
    if (!--steps_left) siglongjmp(before_call, 1);
}

/* Returns whether `call` ran to its end within `steps` instructions. */
static int finishes(void (*call)(void), int steps) {
    steps_left = steps;
    if (sigsetjmp(before_call, 1)) return 0;
    __asm__ volatile("pushfq; orq %0, (%%rsp); popfq" : : "i"(TRAP_FLAG) : "memory", "cc");
    call();
    __asm__ volatile("pushfq; andq %0, (%%rsp); popfq" : : "i"(~TRAP_FLAG) : "memory", "cc");
    return 1;
}

static void count_event(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    heard++;
}

/* Maps what is missing of the buffer, with a call that reports nothing if it is all there. */
static void restore_buffer(void) {
    if (msync(buffer, SIZE, MS_ASYNC)) map_at(buffer, SIZE);
}

/* The stride keeps the test short. */
static void jump_out_of(void (*call)(void), int stride) {
    cache = judged_open(&pins, NULL);
    buffer = map_at(NULL, 3 * SIZE) + SIZE;
    mrcache_subscription_t *subscription = subscribed(buffer, SIZE, count_event);
    call(), restore_buffer(); /* The loader binds the function now. */
    int steps = 1;
    for (int is_done = 0; !is_done; steps += stride) {
        for (size_t page = 0; page < PAGES; page++)
            CHECK(is_fresh(cache, pins, buffer + page * PAGE, PAGE));
        is_done = finishes(call, steps);
        /* This comes first now and then, while the stack is as the jump has left it. */
        if (steps % 4 == 1) OK(mrcache_wait_for_delivery());
        restore_buffer();
        for (size_t page = 0; page < PAGES; page++)
            if (!is_fresh(cache, pins, buffer + page * PAGE, PAGE)) FAIL("stale at step %d", steps);

        OK(mrcache_wait_for_delivery());
        int before = heard;
        CHECK(!madvise(buffer, SIZE, MADV_DONTNEED));
        EVENTUALLY(heard > before);
        OK(mrcache_flush(cache));
        if (memchr(pins->taken, 1, sizeof pins->taken)) FAIL("a pin is left at step %d", steps);
    }
    CHECK(steps > 100);
    mrcache_unsubscribe(subscription);
    mrcache_close(cache);
}

static void discard(void) { madvise(buffer, SIZE, MADV_DONTNEED); }
static void unmap(void) { munmap(buffer, SIZE); }
static void map_over(void) { map_at(buffer, SIZE); }
static void move(void) { mremap(buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer + SIZE); }
static void report(void) { mrcache_report(buffer, SIZE); }
static void invalidate(void) { mrcache_invalidate(cache, buffer, SIZE); }

static void on_own_stack(void (*call)(void), int stride) {
    CHECK(!sigaction(SIGTRAP, &(struct sigaction){.sa_handler = step}, NULL));
    jump_out_of(call, stride);
}

static void out_of_madvise(void) { on_own_stack(discard, 3); }
static void out_of_munmap(void) { on_own_stack(unmap, 7); }
static void out_of_mmap(void) { on_own_stack(map_over, 11); }
static void out_of_mremap(void) { on_own_stack(move, 23); }
static void out_of_a_report(void) { on_own_stack(report, 5); }
static void out_of_an_invalidation(void) { on_own_stack(invalidate, 1); }

static void on_alternate_stack(void *stack, size_t size, int stride) {
    CHECK(!sigaltstack(&(stack_t){stack, 0, size}, NULL));
    struct sigaction action = {.sa_handler = step, .sa_flags = SA_ONSTACK};
    CHECK(!sigaction(SIGTRAP, &action, NULL));
    jump_out_of(discard, stride);
}

static void from_a_mapped_alternate_stack(void) {
    on_alternate_stack(map_at(NULL, 1 << 16), 1 << 16, 13);
}

/* glibc's `longjmp` runs no cleanup from here, so each jump costs a waiter a tenth of a second. */
static void from_an_alternate_stack_that_is_a_local_variable(void) {
    char stack[1 << 16];
    on_alternate_stack(stack, sizeof stack, 41);
}

CASES(CASE(out_of_madvise), CASE(out_of_munmap), CASE(out_of_mmap), CASE(out_of_mremap),
      CASE(out_of_a_report), CASE(out_of_an_invalidation), CASE(from_a_mapped_alternate_stack),
      CASE(from_an_alternate_stack_that_is_a_local_variable))
