/* The caller of a request holds a lock of its own, which another thread wants inside a fork's
   handler, or inside the dynamic loader. No request may wait for either. */
#include "scene.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/io_uring.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int is_wanted;
static mrcache_t *cache;

static void take_lock(void) {
    is_wanted = 1;
    pthread_mutex_lock(&lock);
}

static void give_lock(void) { pthread_mutex_unlock(&lock); }
static void do_nothing(void) {}

static void *fork_once(void *unused) {
    in_child(do_nothing);
    return unused;
}

static int visit(struct dl_phdr_info *info, size_t size, void *context) {
    (void)info, (void)size, (void)context;
    take_lock(), give_lock();
    return 1;
}

static void *list_libraries(void *unused) {
    dl_iterate_phdr(visit, NULL);
    return unused;
}

/* A bounded wait of the library sleeps thousands of times a second. */
static long sleeps(void) {
    struct rusage usage;
    CHECK(!getrusage(RUSAGE_THREAD, &usage));
    return usage.ru_nvcsw;
}

static char data[1 << 16] = {1};

/* A cache's first miss, a hit, a miss in a file, and the miss that starts userfaultfd. */
static void requests_of_each_kind(void) {
    char *pages = cached_pages(cache, 2);
    key_of(cache, pages, PAGE);
    key_of(cache, data + sizeof data / 2, 1);
    syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    cached_pages(cache, 1);
}

static void requests_beside(void *(*wants_the_lock)(void *)) {
    pthread_mutex_lock(&lock);
    is_wanted = 0;
    pthread_t other = spawn(wants_the_lock, NULL);
    EVENTUALLY(is_wanted);
    long before = sleeps();
    requests_of_each_kind();
    if (sleeps() - before > 1000) FAIL("the requests slept %ld times", sleeps() - before);
    give_lock();
    join(other);
}

static void open_cache(void) { cache = opened((mrcache_registrar_t){0}, NULL); }
static void requests_beside_a_fork(void) { requests_beside(fork_once); }
static void requests_beside_the_loader(void) { requests_beside(list_libraries); }

static void no_request_waits_for_a_fork(void) {
    CHECK(!pthread_atfork(take_lock, give_lock, give_lock));
    open_cache();
    in_child(requests_beside_a_fork);
    requests_beside_a_fork();
}

static void no_request_takes_the_loaders_lock(void) {
    open_cache();
    in_child(requests_beside_the_loader);
    requests_beside_the_loader();
}

/* glibc does not reset the lock of `dl_iterate_phdr` in a child. */
static void a_child_makes_requests_though_the_loaders_lock_is_lost(void) {
    open_cache();
    pthread_mutex_lock(&lock);
    pthread_t other = spawn(list_libraries, NULL);
    EVENTUALLY(is_wanted);
    in_child(requests_of_each_kind);
    give_lock();
    join(other);
}

#define LIBRARY "libBrokenLocale.so.1"

static void *load_library(void *unused) {
    CHECK(dlopen(LIBRARY, RTLD_NOW));
    return unused;
}

static int is_library_mapped(void) {
    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    int is_mapped = 0;
    while (fgets(line, sizeof line, maps)) is_mapped |= !!strstr(line, "libBrokenLocale");
    return fclose(maps), is_mapped;
}

static int is_cached(void *buffer) {
    mrcache_handle_t *handle;
    char why[256] = "";
    OK(mrcache_acquire(cache, buffer, 1, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
    mrcache_why_uncached(handle, why, sizeof why);
    return mrcache_release(handle), !*why;
}

static char *map_program(int protection) {
    int file = open("/proc/self/exe", O_RDONLY);
    char *view = mmap(NULL, PAGE, protection, MAP_PRIVATE, file, 0);
    CHECK(view != MAP_FAILED && !close(file));
    return view;
}

/* `dlopen` waits for the callback, and meanwhile holds a lock that `pthread_create` takes. */
static void requests_that_start_threads_beside_a_load(void) {
    pthread_mutex_lock(&lock);
    is_wanted = 0;
    pthread_t lister = spawn(list_libraries, NULL);
    EVENTUALLY(is_wanted);
    pthread_t loader = spawn(load_library, NULL);
    EVENTUALLY(is_library_mapped());

    char *view = map_program(PROT_READ | PROT_WRITE);
    key_of(cache, view, PAGE);
    key_of(cache, map_at(NULL, 64 << 20), 64 << 20);
    requests_of_each_kind();
    mrcache_allocator_t *allocator;
    mrcache_buffer_t *buffer;
    OK(mrcache_allocator_open(cache, MRCACHE_ACCESS_LOCAL_WRITE, 0, &allocator));
    OK(mrcache_alloc(allocator, 1, &buffer));
    mrcache_acquiring_t *acquiring;
    if (mrcache_acquire_in_background(cache, map_at(NULL, PAGE), 1, MRCACHE_ACCESS_LOCAL_WRITE, NULL, &acquiring))
        CHECK_CONTAINS(mrcache_last_error(), "busy");
    map_program(PROT_READ | PROT_EXEC);
    char *pages = cached_pages(cache, 1);

    give_lock();
    join(lister), join(loader);
    EVENTUALLY(is_cached(pages) && is_cached(view));
    OK(mrcache_acquire_in_background(cache, map_at(NULL, PAGE), 1, MRCACHE_ACCESS_LOCAL_WRITE, NULL, &acquiring));
}

static void no_request_waits_for_the_loader_to_start_a_thread(void) {
    cache = opened((mrcache_registrar_t){.flags = MRCACHE_REGISTRAR_PINS_PAGES}, NULL);
    in_child(requests_that_start_threads_beside_a_load);
    requests_that_start_threads_beside_a_load();
}

static int locking_dereg(void *context, void *key) {
    take_lock(), give_lock();
    return plain_dereg(context, key);
}

static void open_and_fork(void) {
    CHECK(!pthread_atfork(take_lock, give_lock, give_lock));
    cached_pages(opened((mrcache_registrar_t){.dereg = locking_dereg}, "fork=unpin"), 1);
    in_child(do_nothing);
}

static void a_worker_unpins_before_its_own_handler_takes_the_registrars_lock(void) {
    open_cache();
    in_child(open_and_fork);
}

static void open_and_use(void) { open_cache(), cached_pages(cache, 1); }

static void a_fork_handler_may_open_a_cache(void) {
    open_cache();
    CHECK(!pthread_atfork(open_and_use, open_and_use, open_and_use));
    in_child(do_nothing);
}

CASES(CASE(no_request_waits_for_a_fork), CASE(no_request_takes_the_loaders_lock),
      CASE(a_child_makes_requests_though_the_loaders_lock_is_lost),
      CASE(no_request_waits_for_the_loader_to_start_a_thread),
      CASE(a_worker_unpins_before_its_own_handler_takes_the_registrars_lock),
      CASE(a_fork_handler_may_open_a_cache))
