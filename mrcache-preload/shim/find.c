/* Finding the peers' functions, and those of our own library. */
#include "shim.h"
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

void *look_up(void *scope, struct symbol wanted) {
    void *found = wanted.version ? dlvsym(scope, wanted.name, wanted.version) : dlsym(scope, wanted.name);
    if (!found) dlerror();
    return found;
}

/* A shim's own definition counts as none. */
void *find_from(const char *path, struct symbol wanted) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return dlerror(), NULL;
    void *found = look_up(library, wanted);
    Dl_info place;
    if (!found || !dladdr(found, &place) || strstr(place.dli_fname, "libmrcache-shim")) found = NULL;
    dlclose(library);
    return found;
}

struct pick {
    size_t skip;
    char path[PATH_MAX];
};

/* This runs under a lock of the loader's, which a profiler's `malloc` may need. So it allocates nothing. */
static int copy_path(struct dl_phdr_info *object, size_t size, void *context) {
    struct pick *pick = context;
    (void)size;
    if (pick->skip-- > 0) return 0;
    strncat(pick->path, object->dlpi_name, PATH_MAX - 1);
    return 1;
}

/* A library that was loaded privately is not in the global scope, and a process may hold several
 * such copies of one peer. */
void *find(struct symbol wanted, void *caller) {
    Dl_info from;
    void *found = look_up(RTLD_NEXT, wanted);
    if (!found && dladdr(caller, &from)) found = find_from(from.dli_fname, wanted);
    /* The caller need not depend on the peer itself. `dlopen` must not be called during a walk
     * over the objects, so each walk fetches one name. */
    for (size_t index = 0; !found; index++) {
        struct pick pick = {index, ""};
        if (!dl_iterate_phdr(copy_path, &pick)) break;
        found = find_from(pick.path, wanted);
    }
    return found;
}

/* `$ORIGIN` would not do. It is the folder of whoever calls libc's `dlopen`, and sanitizers and
 * profilers stand in between. */
static void *load_library(void) {
    static const char file[] = "libmrcache-preload.so";
    Dl_info shim;
    if (!dladdr(file, &shim)) return NULL;
    const char *slash = strrchr(shim.dli_fname, '/');
    size_t folder = slash ? (size_t)(slash + 1 - shim.dli_fname) : 0;
    char path[folder + sizeof file];
    memcpy(mempcpy(path, shim.dli_fname, folder), file, sizeof file);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static void *do_nothing(const void *first, const void *second, const void *third) {
    (void)first, (void)second, (void)third;
    return NULL;
}

static void *_Atomic library;

int is_library_loaded(void) {
    return library != NULL;
}

entry_point *entry(const char *name) {
    static _Atomic int has_failed;
    if (has_failed) return do_nothing;
    if (!library) library = load_library();
    entry_point *function = library ? dlsym(library, name) : NULL;
    if (!function && !has_failed++) {
        dprintf(STDERR_FILENO, "mrcache-run: the program goes on without mrcache: %s\n", dlerror());
    }
    return function ? function : do_nothing;
}
