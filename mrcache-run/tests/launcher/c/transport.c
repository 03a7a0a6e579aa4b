/* A transport for Open MPI 4.1, built on its real headers, that only keeps count. The argument
 * names a case. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <opal_config.h>

#include <opal/mca/rcache/base/base.h>
#include <opal/memoryhooks/memory.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MUST(holds) ((holds) ? (void)0 : (printf("line %d: not %s\n", __LINE__, #holds), exit(1)))

enum { PAGE = 4096, READ = MCA_RCACHE_ACCESS_REMOTE_READ, ANY = MCA_RCACHE_ACCESS_ANY };

struct region {
    mca_rcache_base_registration_t super;
    int serial;
    char rest[1000];
};

static mca_rcache_base_module_t *cache;
static _Atomic int made, live, room = 1 << 20;
/* Only threads that have called the cache may run the callbacks. */
static _Thread_local int is_caller;
static char *pages;
/* A cache under the transport, if any, and how many registrations that has made. */
static int (*ask_below)(void *, size_t), made_below;

static int reg(void *context, void *base, size_t size, mca_rcache_base_registration_t *it) {
    MUST(is_caller && context == &cache && it->rcache == cache);
    MUST(it->base == base && it->bound == it->base + size - 1);
    MUST(strcmp(cache->rcache_component->rcache_version.mca_component_name, "grdma") == 0);
    if (live == room) return OPAL_ERR_OUT_OF_RESOURCE;
    if (ask_below) made_below = ask_below(base, size);
    struct region *region = (struct region *)it;
    memset(region->rest, 1, sizeof region->rest);
    region->serial = ++made, live++;
    return OPAL_SUCCESS;
}

static int dereg(void *context, mca_rcache_base_registration_t *it) {
    MUST(is_caller && context == &cache && ((struct region *)it)->serial > 0);
    ((struct region *)it)->serial = 0, live--;
    return OPAL_SUCCESS;
}

static struct region *hold(int first, int count, uint32_t flags, int access) {
    mca_rcache_base_registration_t *it;
    MUST(cache->rcache_register(cache, pages + first * PAGE, count * PAGE, flags, access, &it) == OPAL_SUCCESS);
    MUST((it->access_flags & access) == access && (it->flags & flags) == flags);
    return (struct region *)it;
}

static int release(struct region *region) {
    int serial = region->serial;
    MUST(serial > 0 && cache->rcache_deregister(cache, &region->super) == OPAL_SUCCESS);
    return serial;
}

static int use(int first, int count, int access) {
    return release(hold(first, count, 0, access));
}

static void hits(void) {
    struct region *first = hold(0, 4, 0, READ), *second = hold(1, 1, 0, READ);
    MUST(first == second && first->super.access_flags == READ);
    MUST(release(first) == 1 && release(second) == 1 && use(0, 4, READ) == 1);
    MUST(use(8, 4, ANY) == 2 && use(8, 1, READ) == 2 && use(9, 1, MCA_RCACHE_ACCESS_LOCAL_WRITE) == 2);
    MUST(use(16, 1, MCA_RCACHE_ACCESS_REMOTE_WRITE) == 3);
    mca_rcache_base_registration_t *found;
    MUST(cache->rcache_find(cache, pages, PAGE, &found) == OPAL_SUCCESS && release((struct region *)found) == 1);
    MUST(cache->rcache_find(cache, pages + 32 * PAGE, PAGE, &found) == OPAL_SUCCESS && !found);
    MUST(made == 3 && live == 3);
}

static void flags(void) {
    MUST(use(0, 1, ANY) == 1);
    MUST(release(hold(0, 1, MCA_RCACHE_FLAGS_CACHE_BYPASS | MCA_RCACHE_FLAGS_SO_MEM, ANY)) == 2 && live == 1);
    MUST(release(hold(0, 1, MCA_RCACHE_FLAGS_CUDA_GPU_MEM, ANY)) == 3 && live == 1);
    MUST(release(hold(0, 1, MCA_RCACHE_FLAGS_SO_MEM, ANY)) == 4);
    MUST(release(hold(0, 0, 0, ANY)) == 5 && live == 2);
}

static void on_ucx(void) {
    MUST(ask_below = dlsym(dlopen(getenv("UCX_PLUG_IN"), RTLD_NOW), "ask_ucx"));
    MUST(use(0, 4, READ) == 1 && made_below == 1);
    MUST(syscall(SYS_madvise, pages + PAGE, PAGE, MADV_DONTNEED) == 0);
    MUST(use(0, 4, READ) == 2 && live == 1 && made_below == 2);
}

/* A small buffer is in flight under a large registration when the rest of that is freed. */
static void freed_around(int kept, int freed) {
    MUST(use(0, 8, READ) == 1);
    struct region *held = hold(kept, 4, 0, READ);
    MUST(munmap(pages + freed * PAGE, 4 * PAGE) == 0);
    usleep(20000);
    MUST(use(kept, 4, READ) == 2 && live == 2);
    MUST(release(held) == 1);
    MUST(use(16, 1, READ) == 3 && live == 2);
}

static void freed_tail(void) {
    freed_around(0, 4);
}

static void freed_head(void) {
    freed_around(4, 0);
}

static void full(void) {
    room = 2;
    for (int page = 0; page < 20; page += 2) use(page, 1, READ);
    struct region *first = hold(30, 1, 0, READ), *second = hold(32, 1, 0, READ);
    mca_rcache_base_registration_t *none;
    MUST(cache->rcache_register(cache, pages, PAGE, 0, READ, &none) == OPAL_ERR_OUT_OF_RESOURCE && !none);
    MUST(!cache->rcache_evict(cache));
    release(first), release(second);
    MUST(cache->rcache_evict(cache) && live == 1);
}

static void unpinned(void) {
    struct region *first = hold(0, 1, 0, READ);
    MUST(use(0, 1, READ) == 1 && live == 1);
    MUST(release(first) == 1 && live == 0);
}

static void uncached(void) {
    MUST(use(0, 1, READ) == 1 && use(0, 1, READ) == 2 && live == 0);
}

static void *keep_in_flight(void *seed) {
    struct region *in_flight[64] = {0};
    unsigned state = (uintptr_t)seed;
    is_caller = 1;
    for (int step = 0; step < 4096 + 64; step++) {
        int page = rand_r(&state) % 32 * 2;
        if (in_flight[step % 64]) release(in_flight[step % 64]);
        if (step < 4096) in_flight[step % 64] = hold(page, 1, 0, READ);
        if (step % 100 == 0) madvise(pages + page * PAGE, PAGE, MADV_DONTNEED);
    }
    return NULL;
}

static void threads(void) {
    pthread_t all[4];
    for (uintptr_t at = 0; at < 4; at++) MUST(pthread_create(all + at, NULL, keep_in_flight, (void *)at) == 0);
    for (int at = 0; at < 4; at++) pthread_join(all[at], NULL);
    MUST(made < 1000);
}

int main(int count, char **arguments) {
#define CASE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(hits), CASE(flags),    CASE(on_ucx),   CASE(freed_tail), CASE(freed_head),
                 CASE(full), CASE(unpinned), CASE(uncached), CASE(threads)};
    mca_rcache_base_resources_t resources = {"test", &cache, sizeof(struct region), reg, dereg};
    is_caller = 1;
    MUST(count == 2 && MPI_Init(NULL, NULL) == MPI_SUCCESS);
    printf("patched before the first cache: %s\n", opal_mem_hooks_support_level() ? "yes" : "no");
    MUST(cache = mca_rcache_base_module_create("grdma", NULL, &resources));
    pages = mmap(NULL, 64 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        if (strcmp(arguments[1], cases[at].name) == 0) cases[at].run();
    }
    MUST(mca_rcache_base_module_destroy(cache) == OPAL_SUCCESS && made > 0 && live == 0);
    return MPI_Finalize();
}
