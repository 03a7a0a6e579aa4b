/* Interposes the allocator, and shows that the event path never enters it.
 * With LIBRARY defined, the library is loaded at run time, where thread-local storage allocates. */
#define _GNU_SOURCE
#include "check.h"

#include <dlfcn.h>
#include <mrcache.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef LIBRARY
#define CALL(name) ((__typeof__(&name))dlsym(dlopen(LIBRARY, RTLD_NOW), #name))
#else
#define CALL(name) name
#endif

static atomic_int entries, armed;

/* Threads are told by their names, because the userfaultfd reader is on the event path too. */
static void note(void) {
    char name[16];
    if (armed && !prctl(PR_GET_NAME, name))
        entries += !strcmp(name, "changer") || !strcmp(name, "mrcache-uffd");
}

#define INTERPOSE(type, name, parameters, arguments) \
    type __libc_##name parameters; \
    type name parameters { return note(), __libc_##name arguments; }

INTERPOSE(void *, malloc, (size_t size), (size))
INTERPOSE(void *, calloc, (size_t count, size_t size), (count, size))
INTERPOSE(void *, realloc, (void *old, size_t size), (old, size))
INTERPOSE(void *, memalign, (size_t align, size_t size), (align, size))

void __libc_free(void *);
void free(void *old) { note(), __libc_free(old); }

int posix_memalign(void **out, size_t align, size_t size) { return !(*out = memalign(align, size)); }

enum { SIZE = 1 << 16, BUFFERS = 6, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };
static char *buffers[BUFFERS];
static pthread_key_t at_exit;
static atomic_int heard;

static void unmap_while_dying(void *buffer) {
    prctl(PR_SET_NAME, "changer");
    CHECK(!munmap(buffer, SIZE));
    prctl(PR_SET_NAME, "done");
}

/* The library has never run on this thread. */
static void *change_pages(void *unused) {
    prctl(PR_SET_NAME, "changer");
    CHECK(!munmap(buffers[0], SIZE));
    CHECK(!syscall(SYS_munmap, buffers[1], SIZE));
    CHECK(mmap(buffers[2], SIZE, PROT_READ, PRIVATE | MAP_FIXED, -1, 0) == buffers[2]);
    CHECK(mremap(buffers[3], SIZE, SIZE / 2, 0) == buffers[3]);
    for (int i = 0; i < 5000; i++) CHECK(!madvise(buffers[4], SIZE, MADV_DONTNEED));
    int segment = shmget(IPC_PRIVATE, SIZE, 0600);
    void *attached = shmat(segment, NULL, 0);
    CHECK(!shmctl(segment, IPC_RMID, NULL) && !shmdt(attached));
    prctl(PR_SET_NAME, "done");
    pthread_setspecific(at_exit, buffers[5]);
    return unused;
}

static int reg(void *context, const mrcache_request_t *request, void **key) {
    (void)request;
    *key = context;
    return 0;
}

static int dereg(void *context, void *key) { return context != key; }

static void listen(void *context, void *addr, size_t len, uint32_t cause) {
    (void)context, (void)addr, (void)len, (void)cause;
    heard++;
}

static void run(const char *options) {
    mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = reg, .dereg = dereg};
    mrcache_t *cache;
    mrcache_subscription_t *subscription;
    CHECK_EQ(CALL(mrcache_open)(&registrar, options, &cache), 0);
    CHECK_EQ(CALL(mrcache_subscribe)(NULL, SIZE_MAX, listen, NULL, &subscription), 0);
    for (int i = 0; i < BUFFERS; i++) {
        mrcache_handle_t *handle;
        buffers[i] = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, PRIVATE, -1, 0);
        CHECK_EQ(CALL(mrcache_acquire)(cache, buffers[i], SIZE, 0, &handle), 0);
        CALL(mrcache_release)(handle);
    }

    pthread_t thread;
    armed = 1;
    CHECK(!pthread_key_create(&at_exit, unmap_while_dying));
    CHECK(!pthread_create(&thread, NULL, change_pages, NULL) && !pthread_join(thread, NULL));
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    for (; counters.invalidations < BUFFERS || !heard; usleep(1000))
        CHECK_EQ(CALL(mrcache_counters)(cache, &counters), 0);
    CHECK_EQ(entries, 0);

    /* The control: the library's own allocations are seen. */
    __typeof__(&mrcache_subscribe) subscribe = CALL(mrcache_subscribe);
    prctl(PR_SET_NAME, "changer");
    CHECK(!subscribe(NULL, SIZE_MAX, listen, NULL, &subscription) && entries > 0);
}

static void hooks(void) { run("monitors=memhooks"); }
static void userfaultfd(void) { run("monitors=uffd"); }
static void both(void) { run("monitors=memhooks+uffd"); }

CASES(CASE(hooks), CASE(userfaultfd), CASE(both))
