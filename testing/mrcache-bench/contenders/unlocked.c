/*
 * The least that a hit costs a single-threaded UCP: a lookup in UCX's page table and a plain count,
 * with no lock. It hears no events and never evicts, so it serves only for hits on one thread.
 */
#include "contender.h"

#include <stdlib.h>
#include <ucs/datastruct/pgtable.h>

typedef struct {
    ucs_pgt_region_t super;
    size_t holders, key;
} region_t;

static ucs_pgtable_t table;

static ucs_pgt_dir_t *new_directory(const ucs_pgtable_t *owner)
{
    (void)owner;
    return malloc(sizeof(ucs_pgt_dir_t));
}

static void free_directory(const ucs_pgtable_t *owner, ucs_pgt_dir_t *directory)
{
    (void)owner;
    free(directory);
}

int contender_open(const char *options, size_t max_entries)
{
    (void)options, (void)max_entries;
    return ucs_pgtable_init(&table, new_directory, free_directory);
}

/* The range is in whole units of the table, which are 16 bytes, and overlaps no region. */
__attribute__((noinline, cold)) static region_t *insert(uintptr_t addr, size_t len)
{
    region_t *region = malloc(sizeof *region);
    if (!region) return NULL;
    *region = (region_t){{addr, addr + len}, 1, count_registration(len)};
    return ucs_pgtable_insert(&table, &region->super) ? (free(region), NULL) : region;
}

static inline void *acquire(uintptr_t addr, size_t len, int writes)
{
    (void)writes;
    region_t *region = (region_t *)ucs_pgtable_lookup(&table, addr);
    if (!region || addr + len > region->super.end) return insert(addr, len);
    region->holders++;
    /* The caller posts its request here, so the count is really stored. */
    __asm__ volatile("" ::: "memory");
    return region;
}

static inline size_t key_of(void *handle)
{
    return ((region_t *)handle)->key;
}

static inline void release(void *handle)
{
    ((region_t *)handle)->holders--;
}
