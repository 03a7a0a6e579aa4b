/*
 * Loads a library, discards a buffer through it and unloads it, over and over. Other threads go on
 * hitting in a second cache, also while the library is still being loaded.
 */
#include "check.h"
#include "probe.h"
#include <dlfcn.h>
#include <mrcache.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

static int reg(void *context, const mrcache_request_t *request, void **key) {
    return (void)request, *key = context, 0;
}

static int dereg(void *context, void *key) { return (void)context, (void)key, 0; }

static void *keep_hitting(void *cache) {
    static char bytes[64];
    for (mrcache_handle_t *handle;; mrcache_release(handle), sched_yield())
        OK(mrcache_acquire(cache, bytes, sizeof bytes, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
    return NULL;
}

int main(int argc, char **argv) {
    CHECK_EQ(argc, 2);
    char *buffer = mmap(NULL, PROBE_LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mrcache_t *other;
    OK(mrcache_open(&(mrcache_registrar_t){.struct_size = sizeof(mrcache_registrar_t), .reg = reg, .dereg = dereg}, NULL, &other));
    for (int i = 0; i < 2; i++) CHECK(!pthread_create(&(pthread_t){0}, NULL, keep_hitting, other));
    for (int round = 0; round < 100; round++) {
        probe_is_cached(buffer);
        void *library = dlopen(argv[1], RTLD_NOW);
        CHECK(library);
        if (round % 2) probe_is_cached(buffer);
        CHECK_EQ(((long (*)(char *, size_t))dlsym(library, "discard"))(buffer, PROBE_LEN), 0);
        CHECK(!dlclose(library));
    }
    probe_is_cached(buffer);
    CHECK(probe_is_cached(buffer));
    probe_report();
    _Exit(0);
}
