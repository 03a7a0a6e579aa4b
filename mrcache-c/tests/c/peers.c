/* Naming the other patchers, and feeding UCX and libfabric. Nothing here links to either. */
#include "check.h"
#include <dlfcn.h>
#include <mrcache.h>
#include <rdma/fabric.h>
#include <rdma/fi_ext.h>
#include <sys/mman.h>
#include <ucm/api/ucm.h>

#define FUNCTION(library, name) \
    ((__typeof__(name) *)dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), #name))

static void ucx_is_named_once_it_is_loaded(void) {
    char text[1024] = "x";
    OK(mrcache_patchers(text, 1));
    CHECK_EQ(*text, 0);
    CHECK(dlopen("libucs.so.0", RTLD_LAZY));
    OK(mrcache_patchers(text, sizeof text));
    CHECK(!strncmp(text, "UCX (/", 6));
    CHECK_CONTAINS(text, "brk, sbrk\n");
    REFUSED(mrcache_patchers(text, 4), MRCACHE_ERR_TRUNCATED, "needs");
    CHECK(!strcmp(text, "UCX"));
    REFUSED(mrcache_patchers(NULL, 4), MRCACHE_ERR_NULL_ARGUMENT, "buffer");
}

static void *volatile unmapped;

static void on_unmap(ucm_event_type_t type, ucm_event_t *event, void *arg) {
    (void)type, (void)arg;
    unmapped = event->vm_unmapped.address;
}

static void ucx_hears_of_an_unmap_without_hooks_of_its_own(void) {
    setenv("UCX_MEM_MMAP_HOOK_MODE", "none", 1);
    OK(mrcache_feed_ucx());
    CHECK_EQ(FUNCTION("libucm.so.0", ucm_set_event_handler)(UCM_EVENT_VM_UNMAPPED, 0, on_unmap, 0), 0);
    void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(unmapped != page);
    munmap(page, 4096);
    CHECK(unmapped == page);
}

/* Offers libfabric a monitor, as Open MPI would. */
static int import_another_monitor(void) {
    static struct fi_ops_mem_monitor ops = {.size = sizeof ops};
    static struct fid_mem_monitor monitor = {.fid.fclass = FI_CLASS_MEM_MONITOR, .export_ops = &ops};
    struct fid *cache;
    CHECK_EQ(FUNCTION("libfabric.so.1", fi_open)(FI_VERSION(1, 13), "mr_cache", 0, 0, 0, &cache, 0), 0);
    return fi_import_fid(cache, &monitor.fid, 0);
}

static void libfabric_takes_our_monitor_and_then_no_other(void) {
    REFUSED(mrcache_feed_libfabric("monitor=uffd"), MRCACHE_ERR_BAD_OPTION, "monitor");
    OK(mrcache_feed_libfabric(NULL));
    CHECK_EQ(import_another_monitor(), -FI_EBUSY);
}

static void libfabric_is_not_fed_if_another_monitor_was_first(void) {
    CHECK(dlopen("libfabric.so.1", RTLD_LAZY));
    CHECK_EQ(import_another_monitor(), 0);
    REFUSED(mrcache_feed_libfabric(NULL), MRCACHE_ERR_PEER, "another library");
}

CASES(CASE(ucx_is_named_once_it_is_loaded),
      CASE(ucx_hears_of_an_unmap_without_hooks_of_its_own),
      CASE(libfabric_takes_our_monitor_and_then_no_other),
      CASE(libfabric_is_not_fed_if_another_monitor_was_first))
