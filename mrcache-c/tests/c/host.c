/* Loads the plug-ins named after the options, uses them together, and unloads them. Three times. */
#include "ledger.h"
#include <dlfcn.h>
#include <pthread.h>

enum { SIZE = 1 << 16 };

static int count;
static void *plugins[2];
static pthread_barrier_t step;

static void check_all(char *pages) {
    for (int i = 0; i < 2 * count; i++)
        CHECK(((int (*)(char *))dlsym(plugins[i % count], "plugin_is_fresh"))(pages));
}

/* It ends after the unloading, when its thread-exit handlers point into the library. */
static void *use_and_linger(void *pages) {
    check_all(pages);
    check_all(map_at(pages, SIZE));
    CHECK(!madvise(pages, SIZE, MADV_DONTNEED));
    check_all(pages);
    pthread_barrier_wait(&step);
    pthread_barrier_wait(&step);
    return NULL;
}

int main(int argc, char **argv) {
    count = argc - 2;
    pthread_barrier_init(&step, NULL, 2);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < count; i++) {
            if (!(plugins[i] = dlopen(argv[2 + i], RTLD_NOW))) FAIL("%s", dlerror());
            ((void (*)(const char *))dlsym(plugins[i], "plugin_open"))(argv[1]);
        }
        char *pages = map_at(NULL, SIZE);
        FILE *file = fopen(argv[0], "rm"); /* glibc maps it, and `fclose` unmaps it. */
        CHECK(file && fgetc(file) != EOF);
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, use_and_linger, pages));
        pthread_barrier_wait(&step);
        for (int i = 0; i < count; i++) ((void (*)(void))dlsym(plugins[i], "plugin_close"))();
        puts("unloading"), fflush(stdout);
        for (int i = 0; i < count; i++) CHECK(!dlclose(plugins[i]));

        CHECK(!munmap(pages, SIZE) && !fclose(file));
        pthread_barrier_wait(&step);
        CHECK(!pthread_join(thread, NULL));
    }
    return 0;
}
