/*
 * A cache with the default settings, for a program in any language to try its buffers on.
 *
 * Its pins are pages that `vmsplice` has put in a pipe. Like a NIC, the pipe keeps the pages that
 * were there at the time. Unlike io_uring, it is nothing that the monitors have to cover.
 */
#define _GNU_SOURCE
#include "probe.h"
#include "check.h"
#include <fcntl.h>
#include <inttypes.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mrcache.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { LEN = PROBE_LEN };

typedef struct {
    int pipe[2];
    char *start;
    size_t len;
} pin_t;

static mrcache_t *cache;
static char last_reason[1024];

static int pin(void *context, const mrcache_request_t *request, void **key) {
    (void)context;
    pin_t *made = *key = malloc(sizeof *made);
    CHECK(made && !pipe(made->pipe));
    made->start = request->addr, made->len = request->len;
    CHECK_EQ(vmsplice(made->pipe[1], &(struct iovec){made->start, made->len}, 1, SPLICE_F_NONBLOCK), made->len);
    return 0;
}

static int unpin(void *context, void *key) {
    (void)context;
    pin_t *made = key;
    close(made->pipe[0]), close(made->pipe[1]), free(made);
    return 0;
}

/* Writes new bytes to `buffer`, and says whether the pin that the cache gives for it has them. */
int probe_is_fresh(char *buffer) {
    static const mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = pin, .dereg = unpin};
    static char seen[1 << 16];
    static unsigned stamp;
    if (!cache) OK(mrcache_open(&registrar, "max_entries=64", &cache));
    memset(buffer, stamp++ % 255 + 1, LEN);
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, buffer, LEN, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
    mrcache_why_uncached(handle, last_reason, sizeof last_reason);
    pin_t *made = mrcache_key(handle);
    int copy[2];
    CHECK(!pipe(copy));
    CHECK_EQ(tee(made->pipe[0], copy[1], made->len, 0), made->len);
    CHECK_EQ(read(copy[0], seen, sizeof seen), made->len);
    int is_fresh = !memcmp(seen + (buffer - made->start), buffer, LEN);
    close(copy[0]), close(copy[1]), mrcache_release(handle);
    return is_fresh;
}

static uint64_t hits(void) {
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    if (cache) OK(mrcache_counters(cache, &counters));
    return counters.hits;
}

/* Requests `buffer`. Fails unless it is fresh, and says whether it hit. */
int probe_hits(char *buffer) {
    uint64_t before = hits();
    CHECK(probe_is_fresh(buffer));
    return hits() > before;
}

/* Requests `buffer` twice. Fails unless it is fresh both times, and says whether the second hit. */
int probe_is_cached(char *buffer) { return probe_hits(buffer), probe_hits(buffer); }

/* Whether the last request was served uncached. */
int probe_was_uncached(void) { return *last_reason != 0; }

const char *probe_reason(void) { return last_reason; }

const char *probe_monitors(void) {
    static char monitors[100];
    CHECK(mrcache_monitors(cache, monitors, sizeof monitors) >= 0);
    return monitors;
}

/* Prints the monitors, whether anything has hit, and why the last request was uncached. */
void probe_report(void) {
    printf("%s; %s; %s\n", probe_monitors(), hits() ? "hits" : "no hits", last_reason);
    fflush(stdout);
}

/* Reports, and ends the process. It is killed instead if a hit on `buffer` makes a system call. */
void probe_end_with_hits(char *buffer) {
    struct sock_filter only_exit[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    CHECK(probe_is_cached(buffer));
    probe_report();
    for (int i = 0; i < 1000; i++) {
        mrcache_handle_t *handle;
        OK(mrcache_acquire(cache, buffer, LEN, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
        mrcache_release(handle);
        if (i != 100) continue;
        CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
        CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, only_exit}));
    }
    _exit(0);
}
