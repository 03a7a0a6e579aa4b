/* Stands in front of the calls with which a program begins to use a peer. Each of them loads the
 * library beside this one, tells it where the peer is, and goes on to the peer's own function.
 *
 * The peers also make some of these calls to themselves. That is how we hear of a program which
 * finds its functions with `dlsym`, as Python's ctypes does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Arguments and results are passed on unread, and each of them fits a register. */
typedef intptr_t word;

/* What each peer returns for something that it does not support. */
enum { UCX_UNSUPPORTED = -22, LIBFABRIC_UNSUPPORTED = -ENOSYS, OPEN_MPI_UNSUPPORTED = -8 };

struct symbol {
    const char *name, *version;
};

/* A shim's own definition counts as none. No error is left behind for the program's `dlerror`. */
static void *find_in(void *scope, struct symbol wanted) {
    void *found = wanted.version ? dlvsym(scope, wanted.name, wanted.version) : dlsym(scope, wanted.name);
    Dl_info place;
    if (!found) dlerror();
    if (!found || scope == RTLD_NEXT) return found;
    return dladdr(found, &place) && !strstr(place.dli_fname, "libmrcache-shim") ? found : NULL;
}

/* Looks in a library that is loaded, and in those that it depends on. */
static void *find_from(const char *path, struct symbol wanted) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return dlerror(), NULL;
    void *found = find_in(library, wanted);
    dlclose(library);
    return found;
}

struct pick {
    size_t skip;
    char *path;
};

static int copy_path(struct dl_phdr_info *object, size_t size, void *context) {
    struct pick *pick = context;
    (void)size;
    if (pick->skip-- > 0) return 0;
    pick->path = strdup(object->dlpi_name);
    return 1;
}

/* The definition that `caller` would have reached without the shim. A library that was loaded
 * privately is not in the global scope, and a process may hold several such copies of one peer. */
static void *find(struct symbol wanted, void *caller) {
    Dl_info from;
    void *found = find_in(RTLD_NEXT, wanted);
    if (!found && dladdr(caller, &from)) found = find_from(from.dli_fname, wanted);
    /* The caller need not depend on the peer itself. `dlopen` must not be called during a walk
     * over the objects, so each walk fetches one name. */
    for (size_t index = 0; !found; index++) {
        struct pick pick = {index, NULL};
        if (!dl_iterate_phdr(copy_path, &pick)) break;
        if (pick.path) found = find_from(pick.path, wanted);
        free(pick.path);
    }
    return found;
}

typedef void entry_point(void *, void *);

static void do_nothing(void *first, void *second) {
    (void)first, (void)second;
}

/* A function of the library, which takes up to two addresses. */
static entry_point *entry(const char *name) {
    static void *_Atomic library;
    static _Atomic int has_failed;
    if (has_failed) return do_nothing;
    if (!library) library = dlopen("$ORIGIN/libmrcache-preload.so", RTLD_NOW | RTLD_LOCAL);
    entry_point *function = library ? dlsym(library, name) : NULL;
    if (!function && !has_failed++) {
        dprintf(STDERR_FILENO, "mrcache-run: the program goes on without mrcache: %s\n", dlerror());
    }
    return function ? function : do_nothing;
}

/* Defines `ours`, which tells the library of the peer and then calls the peer's function. */
#define FEED(ours, name, version, feed, unsupported, parameters, arguments)      \
    word ours parameters {                                                       \
        void *caller = __builtin_return_address(0);                              \
        word(*theirs) parameters = find((struct symbol){name, version}, caller); \
        if (!theirs) return unsupported;                                         \
        entry(feed)(theirs, NULL);                                               \
        return theirs arguments;                                                 \
    }

#define FEED_UCX(name, parameters, arguments) \
    FEED(name, #name, NULL, "mrcache_feed_loaded_ucx", UCX_UNSUPPORTED, parameters, arguments)

/* With one `@` the version is not the default, so `dlsym` does not take us for libfabric. */
#define FEED_LIBFABRIC(ours, name, version, parameters, arguments) \
    __asm__(".symver " #ours ", " name "@" version);               \
    FEED(ours, name, version, "mrcache_feed_loaded_libfabric", LIBFABRIC_UNSUPPORTED, parameters, arguments)

/* UCP opens a memory domain for each transport, and every cache of UCX's asks for events. */
FEED_UCX(uct_md_open, (word a, word b, word c, word d), (a, b, c, d))
FEED_UCX(ucm_set_event_handler, (word a, word b, word c, word d), (a, b, c, d))

/* UCX calls this at each miss, and before 1.14 at each hit too, so what is found for a caller is
 * remembered. Later versions have seven arguments and earlier ones six, which ignore the last. */
word ucs_rcache_get(word a, word b, word c, word d, word e, word f, word g) {
    struct route {
        void *caller;
        word (*theirs)(word, word, word, word, word, word, word);
        entry_point *check;
        struct route *next;
    };
    static struct route *_Atomic routes;
    void *caller = __builtin_return_address(0);
    struct route *route = routes, found;
    while (route && route->caller != caller) route = route->next;
    if (!route) {
        found = (struct route){caller, find((struct symbol){"ucs_rcache_get", NULL}, caller), NULL, routes};
        if (!found.theirs) return UCX_UNSUPPORTED;
        /* That also keeps their library loaded. */
        entry("mrcache_feed_loaded_ucx")(found.theirs, NULL);
        found.check = entry("mrcache_check_hooks");
        /* If two threads race here, one route is lost and is found again. */
        route = malloc(sizeof found);
        if (route) *route = found, routes = route;
        route = &found;
    }
    route->check(NULL, NULL);
    return route->theirs(a, b, c, d, e, f, g);
}

/* libfabric reads its parameters when it is first asked for anything, though the shim does not hear
 * that if it was linked with -Bsymbolic. No domain opens without a fabric, and Open MPI calls
 * `fi_open` to put in a monitor of its own. */
FEED_LIBFABRIC(mrcache_fi_param_get, "fi_param_get", "FABRIC_1.0", (word a, word b, word c), (a, b, c))
FEED_LIBFABRIC(mrcache_fi_fabric_1_0, "fi_fabric", "FABRIC_1.0", (word a, word b, word c), (a, b, c))
FEED_LIBFABRIC(mrcache_fi_fabric_1_1, "fi_fabric", "FABRIC_1.1", (word a, word b, word c), (a, b, c))
FEED_LIBFABRIC(mrcache_fi_open, "fi_open", "FABRIC_1.5",
               (word a, word b, word c, word d, word e, word f, word g), (a, b, c, d, e, f, g))

/* Open MPI opens the framework of its caches, and after it that of its transports, before any
 * transport makes a cache. Only the second call is sure to pass from one library to another. */
word mca_base_framework_open(void *framework, word flags) {
    void *caller = __builtin_return_address(0);
    word (*theirs)(void *, word) = find((struct symbol){"mca_base_framework_open", NULL}, caller);
    if (!theirs) return OPEN_MPI_UNSUPPORTED;
    word status = theirs(framework, flags);
    if ((int)status == 0 && (framework == find((struct symbol){"opal_rcache_base_framework", NULL}, theirs) ||
                             framework == find((struct symbol){"opal_btl_base_framework", NULL}, theirs))) {
        entry("mrcache_replace_grdma")(theirs, find((struct symbol){"mca_rcache_grdma_component", NULL}, theirs));
    }
    return status;
}

/* The launcher names its own process if a report is wanted, which that process then writes even if
 * it never uses a peer. */
__attribute__((constructor)) static void start_report(void) {
    const char *process = getenv("MRCACHE_RUN_PID");
    if (process && atol(process) == getpid()) entry("mrcache_start_report")(NULL, NULL);
}
