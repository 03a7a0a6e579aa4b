/* A program that is linked with ring.c, and sets up its ring only after it has cached a buffer. */
#include "check.h"
#include "probe.h"
#include <sys/mman.h>

long discard(char *buffer, size_t len);

int main(void) {
    char *kept = mmap(NULL, 2 * PROBE_LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(probe_is_fresh(kept));
    CHECK_EQ(discard(kept + PROBE_LEN, PROBE_LEN), 0);
    CHECK(probe_is_fresh(kept));
    probe_report();
    CHECK_EQ(discard(kept, PROBE_LEN), 0);
    CHECK(probe_is_fresh(kept));
}
