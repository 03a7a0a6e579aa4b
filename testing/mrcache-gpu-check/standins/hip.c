/* A stand-in for libamdhip64, of the major version of the headers that it is checked against. It
 * keeps the quirks of the real runtime's source that matter to a monitor: of 5.2, or of 6.2. */
#include "heap.h"

#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

_Static_assert(HIP_VERSION_MAJOR == EXPECTED_MAJOR, "these are the headers of another HIP");

static _Thread_local int current;
static _Thread_local hipError_t last_error;

/* Every call starts the runtime, and none notices that it has been destroyed. */
static void enter(void) {
    if (heap_enter() == SHUT_DOWN) heap_misuse("HIP was called after it shut down");
    heap_start();
}

static hipError_t leave(hipError_t error) { return error ? (last_error = error) : hipSuccess; }

static hipError_t valid(bool is_valid) { return leave(is_valid ? hipSuccess : hipErrorInvalidValue); }

hipError_t hipGetLastError(void) {
    hipError_t error = last_error;
    last_error = hipSuccess;
    return error;
}

hipError_t hipInit(unsigned flags) {
    enter();
    return valid(flags == 0);
}

hipError_t hipRuntimeGetVersion(int *version) {
    enter();
    *version = HIP_VERSION_MAJOR * 10000000 + 2 * 100000;
    return hipSuccess;
}

hipError_t hipGetDeviceCount(int *count) {
    enter();
    *count = DEVICES;
    return hipSuccess;
}

hipError_t hipSetDevice(int device) {
    enter();
    current = device;
    return valid(device >= 0 && device < DEVICES);
}

hipError_t hipDeviceReset(void) {
    enter();
    heap_reset(current);
    return hipSuccess;
}

static hipError_t allocate(void **start, enum kind kind, size_t len) {
    enter();
    *start = (void *)heap_alloc(kind, current, len);
    return leave(*start ? hipSuccess : hipErrorOutOfMemory);
}

hipError_t hipMalloc(void **start, size_t len) { return allocate(start, DEVICE, len); }

hipError_t hipFree(void *start) {
    enter();
    return valid(heap_free((uintptr_t)start));
}

hipError_t hipMallocManaged(void **start, size_t len, unsigned flags) {
    return flags == hipMemAttachGlobal ? allocate(start, MANAGED, len) : valid(false);
}

hipError_t hipHostMalloc(void **start, size_t len, unsigned flags) {
    return flags ? valid(false) : allocate(start, PINNED, len);
}

hipError_t hipHostFree(void *start) { return hipFree(start); }

hipError_t hipHostRegister(void *start, size_t len, unsigned flags) {
    enter();
    return valid(!flags && heap_register((uintptr_t)start, len));
}

hipError_t hipMallocAsync(void **start, size_t len, hipStream_t stream) {
    return stream ? valid(false) : allocate(start, POOLED, len);
}

hipError_t hipFreeAsync(void *start, hipStream_t stream) { return stream ? valid(false) : hipFree(start); }

hipError_t hipStreamSynchronize(hipStream_t stream) {
    heap_is_copying = false;
    return valid(!stream);
}

hipError_t hipStreamQuery(hipStream_t stream) { return heap_is_copying ? hipErrorNotReady : valid(!stream); }

hipError_t hipMemcpyDtoD(hipDeviceptr_t to, hipDeviceptr_t from, size_t len) {
    enter();
    struct block target, source;
    if (!len || !heap_find((uintptr_t)to, &target) || !heap_find((uintptr_t)from, &source)) return valid(false);
    heap_is_copying = !(target.synced && source.synced);
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *room, size_t *total) {
    enter();
    *room = *total = heap_room();
    return hipSuccess;
}

#if HIP_VERSION_MAJOR > 5
hipError_t hipPointerSetAttribute(const void *value, hipPointer_attribute attribute, hipDeviceptr_t addr) {
    enter();
    if (heap_sync_fault) return leave((hipError_t)heap_sync_fault);
    return valid(attribute == HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS && *(const unsigned *)value == 1 &&
                 heap_set_synced((uintptr_t)addr));
}
#endif

hipError_t hipMemAddressReserve(void **start, size_t len, size_t alignment, void *hint, unsigned long long flags) {
    return alignment || hint || flags ? valid(false) : allocate(start, RESERVED, len);
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t len, const hipMemAllocationProp *wanted,
                        unsigned long long flags) {
    *handle = (hipMemGenericAllocationHandle_t)heap_create(len, wanted->location.id, true);
    return valid(!flags && wanted->type == hipMemAllocationTypePinned &&
                 wanted->location.type == hipMemLocationTypeDevice);
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) { return valid(handle); }

hipError_t hipMemMap(void *start, size_t len, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags) {
    return valid(!offset && !flags && heap_map((uintptr_t)start, len, (struct physical *)handle));
}

hipError_t hipMemSetAccess(void *start, size_t len, const hipMemAccessDesc *access, size_t count) {
    return valid(start && len && count == 1 && access->flags == hipMemAccessFlagsProtReadWrite);
}

hipError_t hipMemUnmap(void *start, size_t len) { return valid(heap_unmap((uintptr_t)start, len)); }

/* Memory that is not HIP's own is described by the "arena", one object that spans every address.
 * HIP 5 gives it even for host memory where the GPU can fault pages in; here, on the second device. */
static bool find(const void *addr, struct block *block) {
    bool found = heap_find((uintptr_t)addr, block) && block->kind != RESERVED;
    /* Before 6.2 a mapping has no object of its own, and so no ID that would change with it. */
    if (found && block->kind == MAPPED && HIP_VERSION_MAJOR == 5) {
        block->id = block->reserved_id;
        block->start = block->reserved_start;
        block->len = block->reserved_len;
    }
    if (found ? block->kind != FOREIGN : HIP_VERSION_MAJOR > 5 || current == 0) return found;
    *block = (struct block){.len = SIZE_MAX, .id = UINT32_MAX};
    return true;
}

static hipError_t describe(void *data, hipPointer_attribute attribute, const void *addr) {
    struct block block;
    if (!find(addr, &block)) {
        if (attribute == HIP_POINTER_ATTRIBUTE_MEMORY_TYPE && HIP_VERSION_MAJOR == 5)
            heap_misuse("HIP 5 reads through an unknown pointer to learn its type");
        return hipErrorInvalidValue;
    }
    bool is_host = block.kind == PINNED || block.kind == REGISTERED || block.kind == MANAGED;
    switch (attribute) {
    case HIP_POINTER_ATTRIBUTE_MEMORY_TYPE: *(uint32_t *)data = is_host ? hipMemoryTypeHost : hipMemoryTypeDevice; break;
    case HIP_POINTER_ATTRIBUTE_BUFFER_ID: *(uint32_t *)data = (uint32_t)block.id; break;
    case HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS: *(bool *)data = block.synced; break;
    case HIP_POINTER_ATTRIBUTE_IS_MANAGED: *(bool *)data = block.kind == MANAGED; break;
    case HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)data = block.device; break;
    case HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(uintptr_t *)data = block.start; break;
    case HIP_POINTER_ATTRIBUTE_RANGE_SIZE: *(uint32_t *)data = (uint32_t)block.len; break;
    case HIP_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        if (!heap_names_pools) return hipErrorNotSupported;
        *(uintptr_t *)data = block.kind == POOLED;
        break;
    default: return hipErrorNotSupported;
    }
    return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *data, hipPointer_attribute attribute, hipDeviceptr_t addr) {
    enter();
    return leave(describe(data, attribute, addr));
}

hipError_t hipDrvPointerGetAttributes(unsigned count, hipPointer_attribute *attributes, void **data,
                                      hipDeviceptr_t addr) {
    enter();
    int fault = heap_fault();
    if (fault) return leave((hipError_t)fault);
    for (unsigned i = 0; i < count; i++) describe(data[i], attributes[i], addr);
    return valid(addr);
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *start, size_t *len, hipDeviceptr_t addr) {
    enter();
    struct block block;
    if (!find(addr, &block)) return leave(hipErrorNotFound);
    *start = block.kind == REGISTERED ? NULL : (void *)block.start;
    *len = block.len;
    return hipSuccess;
}
