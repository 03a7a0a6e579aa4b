/* mrcache_key and mrcache_release do the same in place as in the library. Built both ways. */
#include "ledger.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(mrcache_release) == defined(MRCACHE_NO_INLINE)
#error "this build does not test what it says"
#endif

enum { SIZE = 1 << 16, MANY = 25000 };

static ledger_t ledger;

static void deny_membarrier(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program));
}

static int is_slot(const mrcache_handle_t *handle) { return !((uintptr_t)handle & 3); }

static mrcache_handle_t *acquire(mrcache_t *cache, char *pages) {
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, pages, SIZE, 0, &handle));
    void *(*in_the_library)(const mrcache_handle_t *) = &mrcache_key;
    CHECK_EQ(mrcache_key(handle), ledger.regs);
    CHECK_EQ(in_the_library(handle), ledger.regs);
    return handle;
}

/* With no call to the cache, as the release alone must bring it about. */
static void all_is_deregistered(void) {
    for (int waited = 0; ledger.deregs != ledger.regs; waited++, usleep(1000)) CHECK(waited < 30000);
}

static void exercise(mrcache_t *cache) {
    CHECK(!mrcache_key(NULL));
    mrcache_release(NULL);

    /* The handles of a miss, of hits, of hits beyond the thread's slots, and of a clone. Each kind
     * in turn is the last on an entry that was retired and passed over while it was held. */
    char *pages = map_at(NULL, SIZE);
    const int lasts[] = {0, 1, MANY - 2, MANY - 1};
    for (int round = 0; round < 4; round++) {
        static mrcache_handle_t *handles[MANY];
        for (int i = 0; i < MANY - 1; i++) handles[i] = acquire(cache, pages);
        OK(mrcache_clone(handles[1], &handles[MANY - 1]));
        CHECK(is_slot(handles[1]) && !is_slot(handles[MANY - 2]) && !is_slot(handles[MANY - 1]));
        map_at(pages, SIZE);
        for (int i = 0; i < MANY; i++)
            if (i != lasts[round]) mrcache_release(handles[i]);
        OK(mrcache_reclaim(cache));
        CHECK_EQ(ledger.deregs, ledger.regs - 1);
        CHECK_EQ(mrcache_key(handles[lasts[round]]), ledger.regs);
        mrcache_release(handles[lasts[round]]);
        all_is_deregistered();
    }

    /* A release leaves a live entry cached, and unheld. */
    void (*in_the_library)(mrcache_handle_t *) = &mrcache_release;
    int regs = ledger.regs;
    for (int i = 0; i < MANY; i++) mrcache_release(acquire(cache, pages));
    in_the_library(acquire(cache, pages));
    CHECK(ledger.regs == regs + 1 && ledger.deregs == regs);
    OK(mrcache_flush(cache));
    CHECK_EQ(ledger.deregs, ledger.regs);

    mrcache_release(acquire(cache, pages));
    mrcache_handle_t *last = acquire(cache, pages);
    mrcache_close(cache);
    CHECK(is_slot(last) && !ledger.destroys);
    mrcache_release(last);
    CHECK_EQ(ledger.destroys, 1);
}

static void with_a_background_thread(void) { exercise(ledger_open(&ledger, NULL)); }
static void without_one(void) { exercise(ledger_open(&ledger, "background=off")); }
static void without_membarrier(void) { deny_membarrier(), with_a_background_thread(); }
static void without_either(void) { deny_membarrier(), without_one(); }

static void once_membarrier_is_taken_away(void) {
    mrcache_t *cache = ledger_open(&ledger, NULL);
    deny_membarrier();
    exercise(cache);
}

CASES(CASE(with_a_background_thread), CASE(without_one), CASE(without_membarrier),
      CASE(without_either), CASE(once_membarrier_is_taken_away))
