/* Caches on real protection domains. */
#include "ledger.h"
#include <errno.h>
#include <infiniband/verbs.h>

enum { SIZE = 1 << 16 };

static struct ibv_pd *new_domain(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    ibv_free_device_list(devices);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    return pd;
}

static void the_keys_are_the_regions_and_the_domain_stays_the_callers(void) {
    struct ibv_pd *pd = new_domain();
    mrcache_t *cache;
    mrcache_handle_t *handle;
    char *pages = map_at(NULL, SIZE);
    OK(mrcache_verbs_open(pd, NULL, &cache));
    OK(mrcache_acquire(cache, pages + 1, SIZE - 2, MRCACHE_ACCESS_REMOTE_WRITE, &handle));

    struct ibv_mr *mr = mrcache_key(handle);
    CHECK(mr->pd == pd && mr->addr == pages && mr->length == SIZE);
    uint32_t lkey = 0, rkey = 0;
    OK(mrcache_verbs_keys(handle, 0, &lkey, NULL));
    OK(mrcache_verbs_keys(handle, 0, NULL, &rkey));
    CHECK(lkey == mr->lkey && rkey == mr->rkey);

    mrcache_close(cache);
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
    mrcache_release(handle);
    CHECK_EQ(ibv_dealloc_pd(pd), 0);
}

typedef struct {
    int count;
    void *addr;
    size_t len;
    uint32_t rkeys[2];
} notices_t;

static void note(void *context, void *addr, size_t len, const uint32_t *rkeys) {
    notices_t *notices = context;
    *notices = (notices_t){notices->count + 1, addr, len, {rkeys[0], rkeys[1]}};
}

static void each_domain_has_a_region_and_a_retirement_names_their_keys(void) {
    struct ibv_pd *pds[] = {new_domain(), new_domain()};
    notices_t notices = {0};
    mrcache_verbs_t verbs = {sizeof verbs, pds, 2, MRCACHE_VERBS_RELAXED_ORDERING, note, &notices};
    mrcache_t *cache;
    mrcache_handle_t *handle;
    char *pages = map_at(NULL, SIZE);
    OK(mrcache_verbs_open_with(&verbs, "background=off", &cache));
    OK(mrcache_acquire(cache, pages, SIZE, MRCACHE_ACCESS_REMOTE_READ, &handle));

    map_at(pages, SIZE);
    CHECK_EQ(notices.count, 0);
    OK(mrcache_reclaim(cache));
    CHECK(notices.count == 1 && notices.addr == pages && notices.len == SIZE);
    struct ibv_mr *mr;
    for (uint32_t i = 0; i < 2; i++) {
        OK(mrcache_verbs_mr(handle, i, &mr));
        CHECK(mr->pd == pds[i] && mr->rkey == notices.rkeys[i]);
    }
    REFUSED(mrcache_verbs_mr(handle, 2, &mr), MRCACHE_ERR_BAD_ARGUMENT, "index 2");
    CHECK(!mr);
    mrcache_release(handle);
    mrcache_close(cache);
    CHECK(notices.count == 1 && !ibv_dealloc_pd(pds[0]) && !ibv_dealloc_pd(pds[1]));
}

static void bad_arguments_are_refused(void) {
    struct ibv_pd *pds[] = {new_domain(), NULL};
    mrcache_t *cache;
    REFUSED(mrcache_verbs_open(NULL, NULL, &cache), MRCACHE_ERR_NULL_ARGUMENT, "`pd`");
    REFUSED(mrcache_verbs_open(pds[0], NULL, NULL), MRCACHE_ERR_NULL_ARGUMENT, "`cache`");
    REFUSED(mrcache_verbs_open(pds[0], "colour=red", &cache), MRCACHE_ERR_BAD_OPTION, "colour");
    REFUSED(mrcache_verbs_open_with(NULL, NULL, &cache), MRCACHE_ERR_NULL_ARGUMENT, "`verbs`");

    mrcache_verbs_t verbs = {0};
    REFUSED(mrcache_verbs_open_with(&verbs, NULL, &cache), MRCACHE_ERR_STRUCT_SIZE, "too short");
    verbs.struct_size = sizeof verbs;
    REFUSED(mrcache_verbs_open_with(&verbs, NULL, &cache), MRCACHE_ERR_NULL_ARGUMENT, "`pds`");
    verbs.pds = pds;
    REFUSED(mrcache_verbs_open_with(&verbs, NULL, &cache), MRCACHE_ERR_BAD_ARGUMENT, "pd_count");
    verbs.pd_count = 65;
    REFUSED(mrcache_verbs_open_with(&verbs, NULL, &cache), MRCACHE_ERR_BAD_ARGUMENT, "most is 64");
    verbs.pd_count = 2;
    REFUSED(mrcache_verbs_open_with(&verbs, NULL, &cache), MRCACHE_ERR_NULL_ARGUMENT, "`pd`");
    verbs.pd_count = 1, verbs.flags = 2;
    REFUSED(mrcache_verbs_open_with(&verbs, NULL, &cache), MRCACHE_ERR_BAD_ARGUMENT, "0x2");
    CHECK(!cache && !ibv_dealloc_pd(pds[0]));

    static ledger_t ledger;
    mrcache_handle_t *handle;
    uint32_t lkey;
    OK(mrcache_acquire(ledger_open(&ledger, NULL), map_at(NULL, SIZE), SIZE, 0, &handle));
    REFUSED(mrcache_verbs_keys(handle, 0, &lkey, NULL), MRCACHE_ERR_VERBS_FOREIGN_HANDLE, "domain");
    REFUSED(mrcache_verbs_keys(NULL, 0, &lkey, NULL), MRCACHE_ERR_NULL_ARGUMENT, "`handle`");
}

CASES(CASE(the_keys_are_the_regions_and_the_domain_stays_the_callers),
      CASE(each_domain_has_a_region_and_a_retirement_names_their_keys),
      CASE(bad_arguments_are_refused))
