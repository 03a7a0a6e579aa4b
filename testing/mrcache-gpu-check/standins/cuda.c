/* A stand-in for libcuda.so.1. Each definition is checked against its declaration in cuda.h. */
#include "heap.h"

#include <cuda.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct CUctx_st {
    atomic_int retains;
    atomic_uint flags;
};

enum { DEPTH = 8 };
static struct CUctx_st primaries[DEVICES];
static _Thread_local CUcontext stack[DEPTH];
static _Thread_local int top;
static atomic_int retained_handles;

#define REQUIRE(condition, error)       \
    do {                                \
        if (!(condition)) return error; \
    } while (0)
#define ENTER()                                                 \
    do {                                                        \
        enum state state = heap_enter();                        \
        REQUIRE(state != IDLE, CUDA_ERROR_NOT_INITIALIZED);     \
        REQUIRE(state != SHUT_DOWN, CUDA_ERROR_DEINITIALIZED);  \
    } while (0)
#define ENTER_CONTEXT() \
    ENTER();            \
    REQUIRE(stack[top] && stack[top]->retains, CUDA_ERROR_INVALID_CONTEXT)
#define ENTER_DEVICE(device) \
    ENTER();                 \
    REQUIRE(device >= 0 && device < DEVICES, CUDA_ERROR_INVALID_DEVICE)

static CUresult valid(bool is_valid) { return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

__attribute__((destructor)) static void check_leaks(void) {
    if (retained_handles) heap_misuse("an allocation handle was not released");
}

CUresult cuInit(unsigned flags) {
    heap_start();
    return valid(flags == 0);
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    *count = DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER_DEVICE(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = !heap_lacks_dma_buf; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: *value = heap_uses_hmm; break;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES: *value = 0; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER_DEVICE(device);
    *context = &primaries[device];
    primaries[device].retains++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER_DEVICE(device);
    if (primaries[device].retains-- == 0) heap_misuse("a context was released too often");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    ENTER_DEVICE(device);
    primaries[device].retains = 0;
    primaries[device].flags = 0;
    heap_reset(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER_DEVICE(device);
    *flags = 0;
    *active = primaries[device].retains > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER();
    stack[top] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER();
    *context = stack[top];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER();
    if (top + 1 == DEPTH) heap_misuse("contexts are pushed and not popped");
    stack[++top] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER();
    if (top == 0) heap_misuse("the program's context was popped");
    *context = stack[top--];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags) {
    ENTER_CONTEXT();
    *flags = stack[top]->flags | CU_CTX_MAP_HOST;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags) {
    ENTER_CONTEXT();
    REQUIRE(!heap_sync_fault, (CUresult)heap_sync_fault);
    REQUIRE(!(flags & CU_CTX_MAP_HOST), CUDA_ERROR_INVALID_VALUE);
    stack[top]->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *room, size_t *total) {
    ENTER_CONTEXT();
    *room = *total = heap_room();
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *start, enum kind kind, size_t len) {
    ENTER_CONTEXT();
    *start = heap_alloc(kind, (int)(stack[top] - primaries), len);
    return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult release(CUdeviceptr start) {
    ENTER();
    return valid(heap_free(start));
}

CUresult cuMemAlloc(CUdeviceptr *start, size_t len) { return allocate(start, DEVICE, len); }

CUresult cuMemFree(CUdeviceptr start) { return release(start); }

CUresult cuMemAllocManaged(CUdeviceptr *start, size_t len, unsigned flags) {
    return flags == CU_MEM_ATTACH_GLOBAL ? allocate(start, MANAGED, len) : valid(false);
}

CUresult cuMemHostAlloc(void **start, size_t len, unsigned flags) {
    CUdeviceptr addr = 0;
    CUresult result = flags ? valid(false) : allocate(&addr, PINNED, len);
    *start = (void *)addr;
    return result;
}

CUresult cuMemFreeHost(void *start) { return release((CUdeviceptr)start); }

CUresult cuMemHostRegister(void *start, size_t len, unsigned flags) {
    ENTER_CONTEXT();
    return valid(!flags && heap_register((uintptr_t)start, len));
}

CUresult cuMemAllocAsync(CUdeviceptr *start, size_t len, CUstream stream) {
    return stream ? valid(false) : allocate(start, POOLED, len);
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream stream) { return stream ? valid(false) : release(start); }

CUresult cuStreamSynchronize(CUstream stream) {
    heap_is_copying = false;
    return valid(!stream);
}

CUresult cuStreamQuery(CUstream stream) { return heap_is_copying ? CUDA_ERROR_NOT_READY : valid(!stream); }

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t len) {
    ENTER_CONTEXT();
    struct block target, source;
    REQUIRE(len && heap_find(to, &target) && heap_find(from, &source), CUDA_ERROR_INVALID_VALUE);
    heap_is_copying = !(target.synced || source.synced || stack[top]->flags & CU_CTX_SYNC_MEMOPS);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    *stream = (CUstream)primaries;
    return valid(!flags);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return valid(stream && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return valid(stream && graph); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)image;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strstr((const char *)module, name);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

static bool has_userfaultfd(uintptr_t addr) {
    FILE *smaps = fopen("/proc/self/smaps", "r");
    if (!smaps) heap_misuse("cannot read /proc/self/smaps");
    char line[4096];
    bool is_inside = false, has_it = false;
    for (uintptr_t start, end; fgets(line, sizeof line, smaps);) {
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) is_inside = start <= addr && addr < end;
        if (is_inside && !strncmp(line, "VmFlags:", 8)) has_it = strstr(line, " uw") || strstr(line, " um");
    }
    fclose(smaps);
    return has_it;
}

/* Every kernel touches the byte that its first argument points to. As in uvm_hmm.c, it cannot
 * reach a mapping that userfaultfd watches. */
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    ENTER_CONTEXT();
    struct block block;
    uintptr_t byte = *(uintptr_t *)arguments[0];
    /* The second argument is the time for which the kernel spins. */
    if (*(uint64_t *)arguments[1]) heap_disturb("a kernel keeps the GPU waiting");
    bool is_reachable = heap_find(byte, &block) || (heap_uses_hmm && !has_userfaultfd(byte));
    if (!is_reachable) heap_disturb("a kernel faults");
    REQUIRE(is_reachable, CUDA_ERROR_ILLEGAL_ADDRESS);
    bool is_one_thread = grid_x * grid_y * grid_z * block_x * block_y * block_z == 1;
    return valid(function && is_one_thread && !shared && !stream && !extra);
}

/* Only with STANDIN_PEER_MEMORY. */
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t len) {
    ENTER_CONTEXT();
    memcpy((void *)to, from, len);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t len, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    return alignment || hint || flags ? valid(false) : allocate(start, RESERVED, len);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t len, const CUmemAllocationProp *wanted,
                     unsigned long long flags) {
    REQUIRE(wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_NOT_SUPPORTED);
    *handle = (uintptr_t)heap_create(len, wanted->location.id, wanted->allocFlags.gpuDirectRDMACapable);
    retained_handles++;
    return valid(!flags && wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr) {
    ENTER();
    struct block block;
    REQUIRE(heap_find((uintptr_t)addr, &block) && block.kind == MAPPED, CUDA_ERROR_INVALID_VALUE);
    *handle = block.physical.id;
    retained_handles++;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    retained_handles--;
    return valid(handle);
}

CUresult cuMemMap(CUdeviceptr start, size_t len, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    return valid(!offset && !flags && heap_map(start, len, (struct physical *)handle));
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t len, const CUmemAccessDesc *access, size_t count) {
    return valid(start && len && count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

CUresult cuMemUnmap(CUdeviceptr start, size_t len) { return valid(heap_unmap(start, len)); }

static CUresult describe(void *data, CUpointer_attribute attribute, const struct block *block) {
    bool has_context = block->id && block->kind != POOLED && block->kind != MAPPED;
    bool is_host = block->kind == PINNED || block->kind == REGISTERED;
    bool is_mapped = block->kind == MAPPED;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)data = has_context ? &primaries[block->device] : NULL;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)data = !block->id ? 0 : is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        break;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: *(unsigned *)data = block->synced; break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        /* Only the upper half tells them apart. */
        *(unsigned long long *)data = (is_mapped && heap_keeps_buffer_ids ? block->reserved_id : block->id) << 32;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)data = block->kind == MANAGED; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)data = block->id ? block->device : CU_DEVICE_INVALID; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)data = is_mapped ? block->reserved_start : block->start;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)data = is_mapped ? block->reserved_len : block->len; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: *(CUdeviceptr *)data = block->start; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *(size_t *)data = block->len; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        *(unsigned long long *)data = is_mapped ? block->physical.id : block->id;
        break;
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        *(unsigned *)data = is_mapped ? block->physical.is_rdma_capable : block->id && block->kind == DEVICE;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(void **)data = block->kind == POOLED ? primaries : NULL; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

/* cuda.h defines these, and lists them for neither of the two queries. */
static bool is_unlisted(CUpointer_attribute attribute) {
    return attribute == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE ||
           attribute == CU_POINTER_ATTRIBUTE_MAPPING_SIZE || attribute == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR ||
           attribute == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr addr) {
    ENTER();
    int fault = heap_fault();
    REQUIRE(!fault, (CUresult)fault);
    struct block block;
    if (!heap_find(addr, &block) || block.kind == RESERVED) block = (struct block){0};
    for (unsigned i = 0; i < count; i++) {
        if (is_unlisted(attributes[i]) && heap_unlisted == IGNORED_IN_LISTS) continue;
        REQUIRE(!is_unlisted(attributes[i]) || heap_unlisted == ANSWERED, CUDA_ERROR_INVALID_VALUE);
        REQUIRE(describe(data[i], attributes[i], &block) == CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE);
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr addr) {
    ENTER();
    struct block block;
    REQUIRE(heap_find(addr, &block) && block.kind != RESERVED, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!is_unlisted(attribute) || heap_unlisted != REFUSED, CUDA_ERROR_INVALID_VALUE);
    return describe(data, attribute, &block);
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *len, CUdeviceptr addr) {
    ENTER_CONTEXT();
    struct block block;
    REQUIRE(heap_find(addr, &block) && block.kind != RESERVED, CUDA_ERROR_NOT_FOUND);
    *start = block.start;
    *len = block.len;
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr addr) {
    ENTER_CONTEXT();
    struct block block;
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && heap_find(addr, &block), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(block.kind != MAPPED, CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(!heap_sync_fault, (CUresult)heap_sync_fault);
    return valid(*(const unsigned *)value == 1 && heap_set_synced(addr));
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr start, size_t len, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    ENTER_CONTEXT();
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags && !heap_lacks_dma_buf, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(len && start % page == 0 && len % page == 0, CUDA_ERROR_INVALID_VALUE);
    struct block block = {0};
    if (heap_find(start, &block) && block.len >= page)
        REQUIRE(stack[top] == &primaries[block.device], CUDA_ERROR_INVALID_CONTEXT);
    /* A range of a reservation must be mapped throughout. */
    uint64_t reserved = block.reserved_id;
    for (uintptr_t at = start; at < start + len && heap_find(at, &block); at = block.start + block.len)
        REQUIRE(block.kind != RESERVED && block.reserved_id == reserved, CUDA_ERROR_INVALID_VALUE);
    *(int *)handle = heap_export(start);
    return CUDA_SUCCESS;
}

/* For the benchmark: starts the driver, and fills a new reservation with mappings. */
uintptr_t standin_map_many(size_t count, size_t len) {
    heap_start();
    primaries[0].retains++;
    uintptr_t start = heap_alloc(RESERVED, 0, count * len);
    for (size_t i = 0; i < count; i++)
        if (!heap_map(start + i * len, len, heap_create(len, 0, true))) heap_misuse("no room for the mappings");
    return start;
}
