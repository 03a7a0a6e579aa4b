/* What the programs share that are timed with the launcher and without. Each prints nanoseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

/* The buffers are apart, so that no cache merges them. */
enum { BUFFER = 64 << 10, STRIDE = 2 * BUFFER };

static inline char *map(size_t size) {
    char *at = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (at == MAP_FAILED) abort();
    return at;
}

/* Prints the time of one step in the quickest of five runs. */
static inline void print_best(void (*run)(void), int steps) {
    double best = 1e18;
    for (int round = 0; round < 5; round++) {
        struct timespec from, to;
        clock_gettime(CLOCK_MONOTONIC, &from);
        run();
        clock_gettime(CLOCK_MONOTONIC, &to);
        double took = (to.tv_sec - from.tv_sec) * 1e9 + (to.tv_nsec - from.tv_nsec);
        if (took < best) best = took;
    }
    printf("%f\n", best / steps);
}
