/* Stands in front of the calls with which a program begins to use a peer. Each of them loads the
 * library beside this one, tells it where the peer is, and goes on to the peer's own function.
 *
 * The peers also make some of these calls to themselves. That is how we hear of a program which
 * finds its functions with `dlsym`, as Python's ctypes does. */
#include "shim.h"
#include <errno.h>
#include <time.h>
#include <unistd.h>

/* What each peer returns for something that it does not support. */
enum { UCX_UNSUPPORTED = -22, LIBFABRIC_UNSUPPORTED = -ENOSYS, OPEN_MPI_UNSUPPORTED = -8 };

/* It is called with as many arguments as the peer's function has, or more, which that ignores. */
typedef word function(word, word, word, word, word, word, word);

#define CALLER __builtin_return_address(0)
#define THEIRS(name, version) ((function *)find((struct symbol){name, version}, CALLER))

/* With one `@` the version is not the default, so `dlsym` does not take us for the peer. */
#define VERSIONED(ours, name, version) __asm__(".symver " #ours ", " name "@" version)

/* What was found for one caller of a function that is called often. */
struct route {
    void *caller;
    function *theirs;
    entry_point *before, *after;
    struct route *next;
};

static struct route *known_route(struct route *routes, void *caller) {
    while (routes && routes->caller != caller) routes = routes->next;
    return routes;
}

/* If two threads race here, one route is lost and is found again. */
static void remember(struct route *_Atomic *routes, struct route found) {
    Dl_info place;
    if (!dladdr(found.theirs, &place) || !dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)) return;
    struct route *route = malloc(sizeof found);
    if (route) *route = found, route->next = *routes, *routes = route;
}

/* UCX patches libc here, as it is loaded, and the hook of 1.13 breaks `mremap`. Skipping this only
 * puts the patches off: UCX makes them once a handler asks for an event that we do not feed it. */
void ucm_mmap_init(void) {}

word ucm_set_event_handler(word a, word b, word c, word d) {
    function *theirs = THEIRS("ucm_set_event_handler", NULL);
    if (!theirs) return UCX_UNSUPPORTED;
    entry("mrcache_feed_loaded_ucx")(theirs, NULL, NULL);
    return theirs(a, b, c, d, 0, 0, 0);
}

word ucs_rcache_create(word parameters, const char *name, word statistics, void **cache) {
    function *theirs = THEIRS("ucs_rcache_create", NULL);
    if (!theirs) return UCX_UNSUPPORTED;
    word status = theirs(parameters, (word)name, statistics, (word)cache, 0, 0, 0);
    if ((int8_t)status == 0) entry("mrcache_note_ucx_cache")(theirs, name, *cache);
    return status;
}

/* UCX calls this at each miss, and before 1.14 at each hit too. */
word ucs_rcache_get(word cache, void *address, void *length, word d, word e, word f, word g) {
    static struct route *_Atomic routes;
    struct route *route = known_route(routes, CALLER), found;
    if (!route) {
        route = &found, found = (struct route){.caller = CALLER, .theirs = THEIRS("ucs_rcache_get", NULL)};
        if (!found.theirs) return UCX_UNSUPPORTED;
        /* For a UCX that is not fed, this gives the function that makes it forget a range. */
        found.after = entry("mrcache_feed_loaded_ucx")(found.theirs, NULL, NULL);
        found.before = found.after ? NULL : entry("mrcache_check_hooks");
        remember(&routes, found);
    }
    if (route->before) route->before(NULL, NULL, NULL);
    word status = route->theirs(cache, (word)address, (word)length, d, e, f, g);
    if (route->after) route->after(address, length, NULL);
    return status;
}

/* libfabric reads this parameter just before it picks a monitor, and so does each provider that is a
 * plug-in. The place for the value tells which of them is asking. */
VERSIONED(mrcache_fi_param_get, "fi_param_get", "FABRIC_1.0");
word mrcache_fi_param_get(word provider, const char *name, void **value) {
    function *theirs = THEIRS("fi_param_get", "FABRIC_1.0");
    if (!theirs) return LIBFABRIC_UNSUPPORTED;
    word status = theirs(provider, (word)name, (word)value, 0, 0, 0, 0);
    if (provider || !name || strcmp(name, "mr_cache_monitor") != 0) return status;
    void *monitor = entry("mrcache_choose_libfabric_monitor")(value, NULL, NULL);
    return monitor ? (*value = monitor, 0) : status;
}

/* The shim does not hear the above from a libfabric that was linked with -Bsymbolic. But no domain
 * opens without a fabric. */
#define FI_FABRIC(ours, version)                                 \
    VERSIONED(ours, "fi_fabric", version);                       \
    word ours(word a, word b, word c) {                          \
        function *theirs = THEIRS("fi_fabric", version);         \
        if (!theirs) return LIBFABRIC_UNSUPPORTED;               \
        entry("mrcache_feed_loaded_libfabric")(theirs, NULL, NULL); \
        return theirs(a, b, c, 0, 0, 0, 0);                      \
    }
FI_FABRIC(mrcache_fi_fabric_1_0, "FABRIC_1.0")
FI_FABRIC(mrcache_fi_fabric_1_1, "FABRIC_1.1")

/* Open MPI calls this to put in a monitor of its own, which must not replace one that we have chosen. */
VERSIONED(mrcache_fi_open, "fi_open", "FABRIC_1.5");
word mrcache_fi_open(word a, const char *name, word c, word d, word e, word f, word g) {
    function *theirs = THEIRS("fi_open", "FABRIC_1.5");
    if (!theirs) return LIBFABRIC_UNSUPPORTED;
    int is_for_cache = name && strcasecmp(name, "mr_cache") == 0;
    if (is_for_cache && entry("mrcache_feed_loaded_libfabric")(theirs, NULL, NULL)) return LIBFABRIC_UNSUPPORTED;
    return theirs(a, (word)name, c, d, e, f, g);
}

/* Open MPI opens the framework of its caches, and after it that of its transports, before any
 * transport makes a cache. Only the second call is sure to pass from one library to another. */
word mca_base_framework_open(void *framework, word flags) {
    function *theirs = THEIRS("mca_base_framework_open", NULL);
    if (!theirs) return OPEN_MPI_UNSUPPORTED;
    word status = theirs((word)framework, flags, 0, 0, 0, 0, 0);
    if ((int)status == 0 && (framework == find((struct symbol){"opal_rcache_base_framework", NULL}, theirs) ||
                             framework == find((struct symbol){"opal_btl_base_framework", NULL}, theirs))) {
        entry("mrcache_replace_grdma")(theirs, find((struct symbol){"mca_rcache_grdma_component", NULL}, theirs), NULL);
    }
    return status;
}

static word nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Passes a registration on to libibverbs, and times it if a report is wanted. */
static word timed(struct route *_Atomic *routes, struct symbol symbol, void *caller, const word arguments[6]) {
    struct route *route = known_route(*routes, caller), found;
    if (!route) {
        route = &found, found = (struct route){.caller = caller, .theirs = find(symbol, caller)};
        if (!found.theirs) return errno = ENOSYS, 0;
        found.before = is_library_loaded() ? entry("mrcache_before_verbs_registration") : NULL;
        found.after = getenv("MRCACHE_REPORT") ? entry("mrcache_note_verbs_registration") : NULL;
        remember(routes, found);
    }
    if (route->before) route->before(NULL, NULL, NULL);
    /* One of these functions may be made of another. */
    static __thread int depth;
    int is_timed = depth++ == 0 && route->after;
    word began = is_timed ? nanoseconds() : 0;
    word region = route->theirs(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5], 0);
    depth--;
    if (region && is_timed) route->after((void *)(nanoseconds() - began), NULL, NULL);
    return region;
}

#define TIMED(name, version)                                                                       \
    VERSIONED(mrcache_##name, #name, version);                                                     \
    word mrcache_##name(word a, word b, word c, word d, word e, word f) {                          \
        static struct route *_Atomic routes;                                                       \
        return timed(&routes, (struct symbol){#name, version}, CALLER, (word[]){a, b, c, d, e, f}); \
    }
TIMED(ibv_reg_mr, "IBVERBS_1.1")
TIMED(ibv_reg_mr_iova2, "IBVERBS_1.8")
TIMED(ibv_reg_dmabuf_mr, "IBVERBS_1.12")

/* AddressSanitizer refuses to come after another library, lest that define `malloc`. The shim does
 * not. The launcher also says so in ASAN_OPTIONS, for a program that has this function itself. */
const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

/* The launcher names its own process if a report is wanted, which that process then writes even if
 * it never uses a peer. */
__attribute__((constructor)) static void start_report(void) {
    const char *process = getenv("MRCACHE_RUN_PID");
    if (process && atol(process) == getpid()) entry("mrcache_start_report")(NULL, NULL, NULL);
}
