/* How much stack each call takes, the first time that a process makes it. */
#include "scene.h"
#include <dlfcn.h>
#include <limits.h>
#include <ucontext.h>

/* What the header promises: for any call, and on top of a memory call's own for its event. */
enum { KIB = 1024, FOR_A_CALL = 10 * KIB, FOR_AN_EVENT = 2 * KIB };

static ledger_t ledger;
static mrcache_t *cache;
static mrcache_handle_t *handle;
static mrcache_subscription_t *subscription;
static char *pages, text[1024];

static void drop_message(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message;
}

static void open_cache(void) { cache = ledger_open(&ledger, "max_entries=64"); }
static void fill(void) { open_cache(), pages = cached_pages(cache, 64); }
static void nothing(void) {}

static void open_strictly(void) { cache = ledger_open(&ledger, "strict=on,fork=unpin"); }

static void open_badly(void) {
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    CHECK(mrcache_open(&registrar, "max_entires=1", &cache));
}

static void miss(void) { cached_pages(cache, 3); }
static void merge(void) { key_of(cache, pages + 1, 40 * PAGE); }

static void miss_on_the_heap(void) {
    key_of(cache, text, sizeof text);
    key_of(cache, malloc(64), 64);
}

static void miss_on_a_file(void) {
    int file = memfd_create("stacks", 0);
    CHECK(!ftruncate(file, PAGE));
    char *mapped = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    key_of(cache, mapped, PAGE), key_of(cache, mapped, PAGE);
}

/* The new chunk is backed with huge pages. */
static void open_pinning(void) {
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    registrar.flags = MRCACHE_REGISTRAR_PINS_PAGES;
    OK(mrcache_open(&registrar, NULL, &cache));
}

static void use_an_allocator(void) {
    mrcache_allocator_t *allocator;
    mrcache_buffer_t *buffer;
    OK(mrcache_allocator_open(cache, MRCACHE_ACCESS_LOCAL_WRITE, SIZE_MAX, &allocator));
    OK(mrcache_alloc(allocator, 16 << 20, &buffer));
    mrcache_free(buffer);
    OK(mrcache_allocator_trim(allocator));
    mrcache_allocator_close(allocator);
}

static void refuse(int status) {
    ledger.reg_status = status;
    CHECK(mrcache_acquire(cache, map_at(NULL, PAGE), PAGE, 1, &handle));
}
static void meet_the_lock_limit(void) { refuse(-ENOMEM); }
static void meet_a_fault(void) { refuse(-EFAULT); }

static void flush(void) {
    ledger.dereg_status = -EIO;
    CHECK(mrcache_flush(cache));
}

static void close_cache(void) { mrcache_close(cache); }
static void reclaim_freed(void) { OK(mrcache_reclaim_freed(pages, 64 * PAGE)); }
static void patchers(void) { OK(mrcache_patchers(text, sizeof text)); }

static void describe(void) {
    uint32_t kind;
    int32_t device;
    OK(mrcache_options(cache, text, sizeof text));
    OK(mrcache_monitors(cache, text, sizeof text));
    OK(mrcache_classify(pages, &kind, &device));
}

static void subscribe(void) { subscription = subscribed(NULL, SIZE_MAX, ignore_event); }

static void unsubscribe(void) {
    OK(mrcache_wait_for_delivery());
    mrcache_unsubscribe(subscription);
}

static void fill_for_unpinning(void) { open_strictly(), cached_pages(cache, 8); }
static void fork_a_child(void) { in_child(nothing); }

/* The rest of the test runs in the child. */
static void fill_and_fork(void) {
    fill();
    pid_t child = fork();
    if (child) _exit(status_of(child) != 0);
}

/* The next miss reads the new code. */
static void fill_and_load(void) { fill(), CHECK(dlopen("libm.so.6", RTLD_NOW)); }

static int reduce_alone(void *context, int64_t *values, size_t count) {
    (void)context, (void)values, (void)count;
    return 0;
}

static int gather_alone(void *context, const void *mine, size_t len, void *all) {
    (void)context, memcpy(all, mine, len);
    return 0;
}

static uint64_t remote_key(void *context, void *key) {
    (void)context;
    return (uintptr_t)key;
}

static void use_windows(void) {
    static const mrcache_group_t group = {
        .struct_size = sizeof group, .size = 1, .reduce_min = reduce_alone, .gather = gather_alone};
    static const mrcache_transport_t transport = {.struct_size = sizeof transport,
        .remote_key = remote_key, .flags = MRCACHE_TRANSPORT_PROCESS_READ};
    mrcache_window_t *window;
    uint64_t addr, key;
    OK(mrcache_window_allocate(cache, &group, &transport, PAGE, 0, &window));
    OK(mrcache_window_free(&window, &group));
    OK(mrcache_window_create_dynamic(cache, &group, &transport, &window));
    OK(mrcache_window_attach(window, pages, PAGE, MRCACHE_ACCESS_REMOTE_READ, 0));
    OK(mrcache_window_resolve(window, 0, (uintptr_t)pages, 8, &addr, &key));
    OK(mrcache_window_free(&window, &group));
}

/* They load the peer, and fail if it is not installed. */
static void feed_ucx(void) { mrcache_feed_ucx(); }
static void feed_libfabric(void) { mrcache_feed_libfabric(NULL); }

static void fill_and_subscribe(void) {
    fill();
    for (size_t i = 0; i < 64; i++) subscribed(pages + i * PAGE, PAGE, ignore_event);
}
static void unmap(void) { CHECK(!munmap(pages, 64 * PAGE)); }

static void move(void) {
    CHECK(mremap(pages, 64 * PAGE, 640 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
}

static void report(void) { mrcache_report(NULL, SIZE_MAX); }

typedef struct {
    void (*prepare)(void);
    case_t call;
    size_t promised;
} scene_t;

#define CALL(prepare, call) {prepare, CASE(call), FOR_A_CALL}
#define EVENT(call) {fill_and_subscribe, CASE(call), FOR_AN_EVENT}

static const scene_t SCENES[] = {
    CALL(nothing, open_cache), CALL(nothing, open_strictly), CALL(nothing, open_badly),
    CALL(open_cache, miss), CALL(fill, miss), CALL(fill_and_fork, miss), CALL(fill, merge),
    CALL(fill, miss_on_the_heap), CALL(fill, miss_on_a_file), CALL(fill, meet_the_lock_limit),
    CALL(fill, meet_a_fault), CALL(fill, flush), CALL(fill, close_cache), CALL(fill, reclaim_freed),
    CALL(fill, patchers), CALL(fill, describe), CALL(nothing, subscribe),
    CALL(subscribe, unsubscribe), CALL(fill_for_unpinning, fork_a_child), CALL(fill_and_load, miss),
    CALL(fill, use_windows), CALL(nothing, feed_ucx), CALL(nothing, feed_libfabric),
    CALL(open_pinning, use_an_allocator),
    EVENT(unmap), EVENT(move), EVENT(report)};

static const scene_t *scene;

static void run_on(char *stack, size_t size) {
    ucontext_t back, coroutine;
    CHECK(!getcontext(&coroutine));
    coroutine.uc_stack = (stack_t){stack, 0, size}, coroutine.uc_link = &back;
    makecontext(&coroutine, scene->call.run, 0);
    CHECK(!swapcontext(&back, &coroutine));
}

static void measure(void) {
    enum { SIZE = 256 * KIB, PAINT = 0x5a };
    char *stack = memset(map_at(NULL, SIZE), PAINT, SIZE);
    OK(mrcache_set_log(MRCACHE_LOG_DEBUG, drop_message, NULL));
    scene->prepare();
    run_on(stack, SIZE);
    size_t used = SIZE;
    while (stack[SIZE - used] == PAINT) used--;
    if (getenv("SHOW_STACKS")) fprintf(stderr, "%s: %zu\n", scene->call.name, used);
    else if (used > scene->promised) FAIL("%s takes %zu bytes of stack", scene->call.name, used);
}

static void *call_below_own_frames(void *unused) {
    volatile char own[2 * KIB];
    own[0] = 1, scene->call.run();
    return own[0] ? unused : NULL;
}

static void on_the_smallest_thread(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    scene->prepare();
    CHECK(!pthread_attr_init(&attributes));
    CHECK(!pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN));
    CHECK(!pthread_create(&thread, &attributes, call_below_own_frames, NULL));
    join(thread);
}

static void for_each_scene(void (*play)(void)) {
    for (scene = SCENES; scene < SCENES + COUNT(SCENES); scene++) {
        pid_t child = fork();
        if (!child) play(), _exit(0);
        if (status_of(child)) FAIL("%s has failed", scene->call.name);
    }
}

static void no_call_takes_more_than_is_promised(void) { for_each_scene(measure); }
static void each_call_works_on_the_smallest_thread(void) { for_each_scene(on_the_smallest_thread); }

CASES(CASE(no_call_takes_more_than_is_promised), CASE(each_call_works_on_the_smallest_thread))
