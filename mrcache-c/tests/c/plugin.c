/* A transport's plug-in, which uses the cache and is then unloaded. */
#include "judge.h"
#include <dlfcn.h>

enum { SIZE = 1 << 16 };

static pins_t *pins;
static mrcache_t *cache;

void plugin_open(const char *options) { cache = judged_open(&pins, options); }

int plugin_is_fresh(char *pages) { return is_fresh(cache, pins, pages, SIZE); }

void plugin_close(void) {
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    OK(mrcache_counters(cache, &counters));
    CHECK(counters.hits > 0);
    mrcache_close(cache);
}

#ifdef UNLOADABLE
/* Defeats the `dlopen` by which the library keeps itself loaded. */
void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags) {
    return flags & RTLD_NODELETE ? &pins : __real_dlopen(name, flags);
}
#endif
