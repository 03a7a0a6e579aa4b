/* Hits in the cache that Open MPI gives a transport, among as many buffers as the argument says.
 * The figures are for one thread, and for two at once. */
#include "timing.h"
#include <mpi.h>
#include <opal/mca/rcache/base/base.h>
#include <pthread.h>

enum { HITS = 20000 };

static mca_rcache_base_module_t *cache;
static char *memory;
static unsigned buffers, threads, registrations;

static int register_nothing(void *data, void *base, size_t size, mca_rcache_base_registration_t *made) {
    (void)data, (void)base, (void)size, (void)made;
    return registrations++, OPAL_SUCCESS;
}

static int deregister_nothing(void *data, mca_rcache_base_registration_t *made) {
    (void)data, (void)made;
    return OPAL_SUCCESS;
}

static void use(size_t index) {
    mca_rcache_base_registration_t *held;
    if (cache->rcache_register(cache, memory + index * STRIDE, BUFFER, 0, MCA_RCACHE_ACCESS_ANY, &held) != 0) abort();
    if (cache->rcache_deregister(cache, held) != 0) abort();
}

static void *hit(void *seed) {
    uint32_t random = (uintptr_t)seed;
    for (int step = 0; step < HITS; step++) use((uint64_t)(random = random * 1664525 + 1013904223) * buffers >> 32);
    return NULL;
}

static void hit_on_each_thread(void) {
    pthread_t running[2];
    for (uintptr_t index = 0; index < threads; index++) pthread_create(&running[index], NULL, hit, (void *)index);
    for (unsigned index = 0; index < threads; index++) pthread_join(running[index], NULL);
}

int main(int count, char **words) {
    int level;
    MPI_Init_thread(&count, &words, MPI_THREAD_MULTIPLE, &level);
    mca_rcache_base_resources_t transport = {
        .cache_name = "benchmark",
        .sizeof_reg = sizeof(mca_rcache_base_registration_t),
        .register_mem = register_nothing,
        .deregister_mem = deregister_nothing,
    };
    cache = mca_rcache_base_module_create("grdma", NULL, &transport);
    buffers = atoi(words[1]), memory = map((size_t)buffers * STRIDE);
    for (unsigned index = 0; index < 2 * buffers; index++) use(index % buffers);
    unsigned before = registrations;
    for (threads = 1; threads <= 2; threads++) print_best(hit_on_each_thread, HITS);
    return MPI_Finalize() || registrations != before;
}
