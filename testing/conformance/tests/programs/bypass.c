/*
 * Discards a buffer through the function `discard` of a library, which is loaded either before the
 * cache opens or after it has cached the buffer. The arguments are the library and `early` or `late`.
 */
#include "check.h"
#include "probe.h"
#include <dlfcn.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
    CHECK_EQ(argc, 3);
    char *buffer = mmap(NULL, PROBE_LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!strcmp(argv[2], "late")) CHECK(probe_is_cached(buffer));
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library);
    long (*discard)(char *, size_t) = (long (*)(char *, size_t))dlsym(library, "discard");
    for (int round = 0; round < 3; round++) {
        CHECK_EQ(discard(buffer, PROBE_LEN), 0);
        CHECK_EQ(buffer[0], 0);
        probe_is_cached(buffer);
    }
    probe_report();
}
