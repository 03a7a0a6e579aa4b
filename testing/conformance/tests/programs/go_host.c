/* Loads library.go, either before the cache opens or after. The arguments are its path and `early` or `late`. */
#include "check.h"
#include "probe.h"
#include <dlfcn.h>

int main(int argc, char **argv) {
    CHECK_EQ(argc, 3);
    char *buffer = aligned_alloc(PROBE_LEN, PROBE_LEN);
    if (!strcmp(argv[2], "late")) CHECK(probe_is_cached(buffer));
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library);
    ((void (*)(void))dlsym(library, "get_busy"))();
    for (int round = 0; round < 100; round++) {
        CHECK(probe_is_cached(buffer));
        CHECK_EQ(((long (*)(char *, size_t))dlsym(library, "discard"))(buffer, PROBE_LEN), 0);
        CHECK_EQ(buffer[0], 0);
    }
    CHECK(((int (*)(void))dlsym(library, "use_heap"))() > 0);
    probe_report();
    _Exit(0);
}
