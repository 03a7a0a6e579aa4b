/* A transport's plug-in, which uses the cache and is then unloaded. */
#include "judge.h"
#include <dlfcn.h>

enum { SIZE = 1 << 16 };

static pins_t *pins;
static mrcache_t *cache;

/* By default the pins' ring calls for userfaultfd, and only one copy of the library can watch a
 * mapping with that. The other serves it uncached. */
static int may_lose_the_watch;

void plugin_open(const char *options) {
    cache = judged_open(&pins, options);
    may_lose_the_watch = !*options;
}

int plugin_is_fresh(char *pages) { return is_fresh(cache, pins, pages, SIZE); }

void plugin_close(void) {
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    OK(mrcache_counters(cache, &counters));
    CHECK(counters.hits > 0 || may_lose_the_watch);
    mrcache_close(cache);
}

#ifdef UNLOADABLE
/* Defeats the `dlopen` by which the library keeps itself loaded. */
void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags) {
    int is_for_keeping = flags & RTLD_NODELETE && !strstr(name, "libc.so");
    return is_for_keeping ? &pins : __real_dlopen(name, flags);
}
#endif
