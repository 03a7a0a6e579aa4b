/* A stand-in for libcuda.so.1. Each definition is checked against its declaration in cuda.h. */
#include "heap.h"

#include <cuda.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

struct CUctx_st {
    atomic_int retains;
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
    *value = !heap_lacks_dma_buf;
    return valid(attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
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

CUresult cuStreamSynchronize(CUstream stream) { return valid(!stream); }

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
    *handle = len;
    retained_handles++;
    return valid(!flags && wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                 wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr) {
    ENTER();
    struct block block;
    REQUIRE(heap_find((uintptr_t)addr, &block) && block.kind == MAPPED, CUDA_ERROR_INVALID_VALUE);
    *handle = block.len;
    retained_handles++;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    retained_handles--;
    return valid(handle);
}

CUresult cuMemMap(CUdeviceptr start, size_t len, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    return valid(len == handle && !offset && !flags && heap_map(start, true));
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t len, const CUmemAccessDesc *access, size_t count) {
    return valid(start && len && count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

CUresult cuMemUnmap(CUdeviceptr start, size_t len) { return valid(len && heap_map(start, false)); }

static CUresult describe(void *data, CUpointer_attribute attribute, const struct block *block) {
    bool has_context = block->id && block->kind != POOLED && block->kind != MAPPED;
    bool is_host = block->kind == PINNED || block->kind == REGISTERED;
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
        *(unsigned long long *)data = block->id << 32;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)data = block->kind == MANAGED; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)data = block->id ? block->device : CU_DEVICE_INVALID; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)data = block->start; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)data = block->len; break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(void **)data = block->kind == POOLED ? primaries : NULL; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr addr) {
    ENTER();
    int fault = heap_fault();
    REQUIRE(!fault, (CUresult)fault);
    struct block block;
    if (!heap_find(addr, &block) || block.kind == RESERVED) block = (struct block){0};
    for (unsigned i = 0; i < count; i++)
        REQUIRE(describe(data[i], attributes[i], &block) == CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr addr) {
    ENTER();
    struct block block;
    REQUIRE(heap_find(addr, &block) && block.kind != RESERVED, CUDA_ERROR_INVALID_VALUE);
    return describe(data, attribute, &block);
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr addr) {
    ENTER_CONTEXT();
    struct block block;
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && heap_find(addr, &block), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(block.kind != MAPPED, CUDA_ERROR_NOT_SUPPORTED);
    return valid(*(const unsigned *)value == 1 && heap_set_synced(addr));
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr start, size_t len, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    ENTER_CONTEXT();
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags && !heap_lacks_dma_buf, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(len && start % page == 0 && len % page == 0, CUDA_ERROR_INVALID_VALUE);
    struct block block;
    if (heap_find(start, &block) && block.len >= page)
        REQUIRE(stack[top] == &primaries[block.device], CUDA_ERROR_INVALID_CONTEXT);
    *(int *)handle = heap_export(start);
    return CUDA_SUCCESS;
}
