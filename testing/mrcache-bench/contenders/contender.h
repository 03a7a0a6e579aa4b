/* What the benchmark asks of a cache. Its registrar only counts. */
#include <stddef.h>
#include <stdint.h>

/* Returns 0 on success. `options` are mrcache's. */
int contender_open(const char *options, size_t max_entries);

/* Acquires, reads the key of, and releases `len` bytes at each address.
 * Returns the sum of the keys, which are all 1. */
size_t contender_use(const uintptr_t *addresses, size_t count, size_t len);

size_t contender_registrations(void);
