/* Loads LIBRARY at run time. glibc then allocates its thread-local storage on a thread's first
 * use, and ends the process if it cannot. */
#include "failing_heap.h"
#include "ledger.h"
#include <dlfcn.h>
#include <pthread.h>

enum { SIZE = 1 << 16, THREADS = 20 };

#define FUNCTIONS(each) \
    each(open) each(acquire) each(release) each(flush) each(set_log) each(last_error) \
    each(window_last_rank)
#define DECLARE(name) __typeof__(&mrcache_##name) name;
#define LOOK_UP(name) CHECK((our.name = dlsym(library, "mrcache_" #name)));

static struct { FUNCTIONS(DECLARE) } our;
static mrcache_t *cache;
static pthread_barrier_t heap_is_gone;
static atomic_int messages, described, undescribed;

static void count(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message;
    messages++;
}

static void *use(void *pages) {
    mrcache_handle_t *handle;
    pthread_barrier_wait(&heap_is_gone);
    CHECK_EQ(our.acquire(cache, pages, SIZE, 0, &handle), 0);
    our.release(handle);
    CHECK_EQ(our.flush(cache), 0);
    CHECK_EQ(our.flush(NULL), MRCACHE_ERR_NULL_ARGUMENT);
    CHECK_EQ(our.window_last_rank(), -1);
    described += !strcmp(our.last_error(), "`cache` is null");
    undescribed += !!strstr(our.last_error(), "no memory to describe");
    return NULL;
}

static void new_threads_need_no_memory(void) {
    void *library = dlopen(LIBRARY, RTLD_NOW);
    CHECK(library);
    FUNCTIONS(LOOK_UP)
    static ledger_t ledger;
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    CHECK_EQ(our.set_log(MRCACHE_LOG_DEBUG, count, NULL), 0);
    CHECK_EQ(our.open(&registrar, NULL, &cache), 0);

    pthread_t threads[THREADS];
    pthread_barrier_init(&heap_is_gone, NULL, THREADS + 1);
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, use, map_at(NULL, SIZE)));
    messages = first_failure = 0;
    last_failure = FOR_GOOD;
    pthread_barrier_wait(&heap_is_gone);
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(ledger.regs == THREADS && messages >= THREADS);
    CHECK(described == 16 && undescribed == THREADS - 16);
}

CASES(CASE(new_threads_need_no_memory))
