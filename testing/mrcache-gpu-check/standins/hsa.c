/* A stand-in for libhsa-runtime64.so.1, checked against hsa.h and hsa_ext_amd.h. */
#include "heap.h"

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <string.h>

#define ENTER() \
    if (heap_enter() != RUNNING) return HSA_STATUS_ERROR_NOT_INITIALIZED

/* HSA's map of allocations lacks virtual-memory mappings and the program's own memory. */
static bool find_allocation(const void *addr, struct block *block) {
    return heap_find((uintptr_t)addr, block) && block->kind != RESERVED && block->kind != MAPPED &&
           block->kind != REGISTERED && block->kind != MANAGED;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
    ENTER();
    if (attribute != HSA_SYSTEM_INFO_VERSION_MAJOR) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    *(uint16_t *)value = 1;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_pointer_info(const void *addr, hsa_amd_pointer_info_t *info, void *(*alloc)(size_t),
                                  uint32_t *count, hsa_agent_t **agents) {
    ENTER();
    if (!info->size || alloc || count || agents) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    hsa_amd_pointer_info_t whole = {.size = info->size, .type = HSA_EXT_POINTER_TYPE_UNKNOWN};
    struct block block;
    if (find_allocation(addr, &block)) {
        whole.type = HSA_EXT_POINTER_TYPE_HSA;
        whole.agentBaseAddress = (void *)block.start;
        whole.sizeInBytes = block.len;
    }
    memcpy(info, &whole, info->size < sizeof whole ? info->size : sizeof whole);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_register_deallocation_callback(void *addr, hsa_amd_deallocation_callback_t callback,
                                                    void *user_data) {
    ENTER();
    struct block block;
    if (!find_allocation(addr, &block)) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    /* The real list grows with each call. Threads that race for a first miss may add a few. */
    if (block.callbacks == 8) heap_misuse("callbacks pile up on one allocation");
    heap_set_on_free((uintptr_t)addr, callback, user_data);
    return HSA_STATUS_SUCCESS;
}

#ifdef HAS_DMA_BUF
hsa_status_t hsa_amd_portable_export_dmabuf(const void *addr, size_t len, int *fd, uint64_t *offset) {
    ENTER();
    struct block block;
    if (!find_allocation(addr, &block) || (uintptr_t)addr - block.start + len > block.len)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    /* Small allocations are parts of a larger buffer, and all of that is exported. */
    uintptr_t start = block.start / GRANULE * GRANULE;
    *fd = heap_export(start);
    *offset = (uintptr_t)addr - start;
    return HSA_STATUS_SUCCESS;
}
#endif
