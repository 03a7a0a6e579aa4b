/* Device pointers through the C library, from a program that is linked with a stand-in driver. */
#include <check.h>
#include <fcntl.h>
#include <mrcache.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

enum { LEN = 4 << 20 };

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define KIND MRCACHE_MEMORY_HIP
#define USE(device) CHECK_EQ(hipSetDevice(device), 0)
#define ALLOC(result) CHECK_EQ(hipMalloc(result, LEN), 0)
#define ALLOC_PINNED(result) CHECK_EQ(hipHostMalloc(result, LEN, 0), 0)
#define ALLOC_MANAGED(result) CHECK_EQ(hipMallocManaged(result, LEN, hipMemAttachGlobal), 0)
#define FREE(addr) CHECK_EQ(hipFree(addr), 0)
#else
#include <cuda.h>
#define KIND MRCACHE_MEMORY_CUDA
#define USE(device) \
    do { \
        CUcontext context; \
        CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, device) && !cuCtxSetCurrent(context)); \
    } while (0)
#define ALLOC(result) CHECK_EQ(cuMemAlloc((CUdeviceptr *)result, LEN), 0)
#define ALLOC_PINNED(result) CHECK_EQ(cuMemHostAlloc(result, LEN, 0), 0)
#define ALLOC_MANAGED(result) CHECK_EQ(cuMemAllocManaged((CUdeviceptr *)result, LEN, CU_MEM_ATTACH_GLOBAL), 0)
#define FREE(addr) CHECK_EQ(cuMemFree((CUdeviceptr)addr), 0)
#endif

static mrcache_request_t last;
static uintptr_t registered;
static atomic_int live;

static int reg(void *context, const mrcache_request_t *request, void **key) {
    (void)context;
    last = *request;
    if (request->flags & MRCACHE_REQUEST_DMABUF) {
        /* A stand-in's dma-buf holds the address at which it begins. */
        uintptr_t start;
        CHECK_EQ(pread(request->dmabuf_fd, &start, sizeof start, 0), sizeof start);
        CHECK_EQ(start + request->dmabuf_offset, request->addr);
    }
    live++;
    *key = (void *)++registered;
    return 0;
}

static int dereg(void *context, void *key) {
    (void)context, (void)key;
    live--;
    return 0;
}

static uint32_t declared;

static mrcache_t *open_cache(const char *options) {
    mrcache_registrar_t registrar = {.struct_size = sizeof registrar, .reg = reg, .dereg = dereg, .flags = declared};
    mrcache_t *cache;
    OK(mrcache_open(&registrar, options, &cache));
    return cache;
}

static uintptr_t key_of(mrcache_t *cache, void *addr, size_t len) {
    mrcache_handle_t *handle;
    OK(mrcache_acquire(cache, addr, len, MRCACHE_ACCESS_LOCAL_WRITE, &handle));
    uintptr_t key = (uintptr_t)mrcache_key(handle);
    mrcache_release(handle);
    return key;
}

static void expect_kind(const void *addr, uint32_t kind, int32_t device) {
    uint32_t found_kind;
    int32_t found_device;
    OK(mrcache_classify(addr, &found_kind, &found_device));
    CHECK_EQ(found_kind, kind);
    CHECK_EQ(found_device, device);
}

static void each_kind_is_classified(void) {
    void *device, *pinned, *managed;
    USE(1);
    ALLOC(&device);
    ALLOC_PINNED(&pinned);
    ALLOC_MANAGED(&managed);
    expect_kind(&device, MRCACHE_MEMORY_HOST, -1);
    expect_kind(pinned, MRCACHE_MEMORY_PINNED_HOST, -1);
    expect_kind((char *)device + LEN - 1, KIND, 1);
    expect_kind(managed, MRCACHE_MEMORY_MANAGED, 1);
}

static void the_registrar_is_told_the_kind_the_device_and_the_dma_buf(void) {
    mrcache_t *cache = open_cache("max_bytes=inf");
    void *device, *pinned;
    USE(1);
    ALLOC(&device);
    key_of(cache, (char *)device + LEN / 4 + 1, 100);
    CHECK(last.kind == KIND && last.device == 1 && last.flags & MRCACHE_REQUEST_DMABUF);
    CHECK_EQ(fcntl(last.dmabuf_fd, F_GETFD), -1);

    ALLOC_PINNED(&pinned);
    key_of(cache, pinned, LEN);
    CHECK(last.kind == MRCACHE_MEMORY_PINNED_HOST && last.device == -1 && last.dmabuf_fd == -1);
}

static void an_address_that_comes_back_gets_a_new_key(void) {
    mrcache_t *cache = open_cache("max_bytes=inf,background=off");
    void *first, *second;
    USE(0);
    ALLOC(&first);
    CHECK_EQ(key_of(cache, first, LEN), 1);
    CHECK_EQ(key_of(cache, first, LEN), 1);
    FREE(first);
    USE(1);
    ALLOC(&second);
    CHECK(first == second);
    CHECK_EQ(key_of(cache, second, LEN), 2);
    CHECK_EQ(last.device, 1);
    OK(mrcache_reclaim(cache));
    CHECK_EQ(live, 1);
}

static void freed_memory_is_unpinned_without_a_call(void) {
    mrcache_t *cache = open_cache("max_bytes=inf");
    void *device;
    USE(0);
    ALLOC(&device);
    key_of(cache, device, LEN);
    CHECK_EQ(live, 1);
    FREE(device);
    alarm(60);
    while (live) usleep(1000);
}

static void an_allocators_hooks_unpin_freed_memory_at_once(void) {
    mrcache_t *cache = open_cache("max_bytes=inf,background=off");
    void *first, *second;
    USE(0);
    ALLOC(&first);
    ALLOC(&second);
    key_of(cache, first, LEN);
    key_of(cache, second, LEN);
    OK(mrcache_reclaim_freed(first, LEN));
    CHECK_EQ(live, 1);
    FREE(first);
    OK(mrcache_reclaim_freed(NULL, 0));
    CHECK_EQ(live, 1);
    FREE(second);
    OK(mrcache_reclaim_freed(NULL, 0));
    CHECK_EQ(live, 0);
}

#ifndef __HIP_PLATFORM_AMD__
void standin_lack_dma_buf(void);
#endif

static void only_memory_without_a_dma_buf_counts_against_the_lock_limit(void) {
    struct rlimit limit = {LEN / 2, LEN / 2};
    CHECK_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    /* The limit does not bind root. */
    CHECK(geteuid() != 0 || seteuid(65534) == 0);
    mrcache_t *cache = open_cache(NULL);
    void *device;
    USE(0);
    ALLOC(&device);
    key_of(cache, device, LEN);
    /* An entry that is above the bound goes three seconds after its last use. */
    sleep(5);
    CHECK_EQ(live, 1);
#ifndef __HIP_PLATFORM_AMD__
    standin_lack_dma_buf();
    for (int round = 0; round < 2; round++) {
        OK(mrcache_flush(cache));
        key_of(cache, device, LEN);
    }
    for (int turn = 0; live && turn < 300; turn++) usleep(100000);
    CHECK_EQ(live, 0);
#endif
}

static void slices_share_a_registration_and_remote_rights_only_if_declared(void) {
    char *device;
    USE(0);
    ALLOC((void **)&device);
    for (int is_declared = 0; is_declared < 2; is_declared++) {
        declared = is_declared ? MRCACHE_REGISTRAR_WIDE_REMOTE_RIGHTS : 0;
        mrcache_t *cache = open_cache("max_bytes=inf");
        mrcache_handle_t *handle;
        CHECK_EQ(key_of(cache, device + LEN / 2, 1), key_of(cache, device, 1));
        OK(mrcache_acquire(cache, device + LEN / 2, 1, MRCACHE_ACCESS_REMOTE_READ, &handle));
        CHECK_EQ(last.len, is_declared ? LEN : sysconf(_SC_PAGESIZE));
    }
}

static void managed_memory_reaches_a_registrar_that_declares_it(void) {
    declared = MRCACHE_REGISTRAR_MANAGED_MEMORY;
    mrcache_t *cache = open_cache("max_bytes=inf");
    void *managed;
    USE(0);
    ALLOC_MANAGED(&managed);
    CHECK_EQ(key_of(cache, managed, LEN), 1);
    CHECK_EQ(key_of(cache, managed, LEN), 1);
    CHECK(last.kind == MRCACHE_MEMORY_MANAGED && last.dmabuf_fd == -1);
}

#ifndef __HIP_PLATFORM_AMD__
uintptr_t standin_map_many(size_t count, size_t len);

static void a_registrar_that_uses_dma_bufs_gets_a_whole_run_of_mappings(void) {
    char *run = (char *)standin_map_many(8, LEN);
    for (int is_declared = 0; is_declared < 2; is_declared++) {
        declared = is_declared ? MRCACHE_REGISTRAR_USES_DMABUF : 0;
        key_of(open_cache("max_bytes=inf"), run + LEN, 1);
        CHECK_EQ(last.len, is_declared ? 8 * LEN : LEN);
    }
    standin_lack_dma_buf();
    key_of(open_cache("max_bytes=inf"), run + LEN, 1);
    CHECK_EQ(last.len, LEN);
}
#endif

static void another_vendors_memory_is_cached_if_its_frees_are_reported(void) {
    mrcache_t *cache = open_cache("max_bytes=inf");
    void *device = (void *)0x00f0000000000000;
    mrcache_acquire_options_t options = {.struct_size = sizeof options, .kind = MRCACHE_MEMORY_OTHER + 3};
    mrcache_handle_t *handle;
    REFUSED(mrcache_acquire_with_options(cache, device, LEN, 0, &options, &handle), MRCACHE_ERR_DEVICE, "no monitor");
    options.flags = MRCACHE_ACQUIRE_REPORTED | 2 << MRCACHE_ACQUIRE_DEVICE_SHIFT;
    for (uintptr_t round = 0; round < 4; round++) {
        OK(mrcache_acquire_with_options(cache, device, LEN, 0, &options, &handle));
        CHECK_EQ((uintptr_t)mrcache_key(handle), 1 + round / 2);
        mrcache_release(handle);
        if (round % 2) mrcache_report(device, LEN);
    }
    CHECK(last.kind == MRCACHE_MEMORY_OTHER + 3 && last.device == 2 && last.dmabuf_fd == -1);
    options.kind = MRCACHE_MEMORY_UNKNOWN;
    REFUSED(mrcache_acquire_with_options(cache, device, LEN, 0, &options, &handle), MRCACHE_ERR_BAD_ARGUMENT, "kind");
}

static void refusals_say_why(void) {
    mrcache_t *cache = open_cache(NULL);
    mrcache_handle_t *handle;
    void *managed;
    REFUSED(mrcache_acquire_with(cache, &cache, 1, 0, 0, KIND, &handle), MRCACHE_ERR_DEVICE, "not initialised");
    USE(0);
    REFUSED(mrcache_acquire_with(cache, &cache, 1, 0, 0, KIND, &handle), MRCACHE_ERR_DEVICE, "does not know");
    ALLOC_MANAGED(&managed);
    REFUSED(mrcache_acquire(cache, managed, LEN, 0, &handle), MRCACHE_ERR_MANAGED_MEMORY, "migrates");
    CHECK_EQ(registered, 0);
}

CASES(CASE(each_kind_is_classified),
      CASE(the_registrar_is_told_the_kind_the_device_and_the_dma_buf),
      CASE(an_address_that_comes_back_gets_a_new_key),
      CASE(freed_memory_is_unpinned_without_a_call),
      CASE(an_allocators_hooks_unpin_freed_memory_at_once),
      CASE(only_memory_without_a_dma_buf_counts_against_the_lock_limit),
      CASE(slices_share_a_registration_and_remote_rights_only_if_declared),
      CASE(managed_memory_reaches_a_registrar_that_declares_it),
#ifndef __HIP_PLATFORM_AMD__
      CASE(a_registrar_that_uses_dma_bufs_gets_a_whole_run_of_mappings),
#endif
      CASE(another_vendors_memory_is_cached_if_its_frees_are_reported),
      CASE(refusals_say_why))
