/* Another library's registration cache, as the tests drive it. Each file here is one plug-in. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* Real pins, each with a number that is never used again. */
struct pins {
    uint64_t (*pin)(void *addr, size_t len);
    void (*unpin)(uint64_t pin);
    uint64_t (*read)(uint64_t pin, void *addr);
};

struct sight {
    uint64_t registration;
    uint64_t word;
};

void peer_open(const struct pins *pins);
/* Asks the cache for the range, and reads its first word through the registration. */
struct sight peer_look(void *addr, size_t len);
void peer_close(void);

#define MUST(call)                                                                  \
    do {                                                                            \
        long status = (call);                                                       \
        if (status != 0) {                                                          \
            fprintf(stderr, "%s:%d: %s gave %ld\n", __FILE__, __LINE__, #call, status); \
            abort();                                                                \
        }                                                                           \
    } while (0)
