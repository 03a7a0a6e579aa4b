/* Windows from C, on any number of MPI ranks from 2. */
#define _GNU_SOURCE
#include "ledger.h"
#include <mrcache_mpi.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define RIGHTS (MRCACHE_ACCESS_REMOTE_READ | MRCACHE_ACCESS_REMOTE_WRITE)
enum { MAX_RANKS = 16 };

static ledger_t ledger;
static mrcache_t *cache;
static mrcache_group_t world;
static int me, next, read_status;
static uint64_t pids[MAX_RANKS];

static void share(uint64_t mine, uint64_t *all) {
    MPI_Allgather(&mine, 1, MPI_UINT64_T, all, 1, MPI_UINT64_T, MPI_COMM_WORLD);
}

static uint64_t key_for(int rank, uint64_t serial) { return (uint64_t)rank << 32 | serial; }

static uint64_t remote_key(void *context, void *key) {
    return key_for(*(int *)context, (uintptr_t)key);
}

static int get(void *context, int rank, uint64_t addr, uint64_t key, void *into, size_t len) {
    CHECK(context == &me);
    CHECK_EQ(key >> 32, rank);
    struct iovec local = {into, len}, remote = {(void *)addr, len};
    CHECK_EQ(process_vm_readv(pids[rank], &local, 1, &remote, 1, 0), len);
    return read_status;
}

static void put(int rank, uint64_t addr, uint64_t value) {
    struct iovec local = {&value, 8}, remote = {(void *)addr, 8};
    CHECK_EQ(process_vm_writev(pids[rank], &local, 1, &remote, 1, 0), 8);
}

static const mrcache_transport_t transport = {
    .struct_size = sizeof transport, .context = &me, .remote_key = remote_key, .read = get};

/* The last call failed with rank `culprit`'s own text, left nothing, and the next one works. */
static void recovers(int culprit) {
    char theirs[1024];
    strcpy(theirs, mrcache_last_error());
    MPI_Bcast(theirs, sizeof theirs, MPI_CHAR, culprit, MPI_COMM_WORLD);
    CHECK(!strcmp(theirs, mrcache_last_error()));
    CHECK_EQ(mrcache_window_last_rank(), culprit);
    CHECK_EQ(ledger.regs, ledger.deregs);
    ledger.reg_status = ledger.dereg_status = 0;
    mrcache_window_t *window;
    OK(mrcache_window_allocate(cache, &world, &transport, 64, RIGHTS, &window));
    OK(mrcache_window_free(&window, &world));
    CHECK(!window);
}

static void one_rank_fails(int culprit) {
    int here = me == culprit;
    mrcache_window_t *window, *none = NULL;
    ledger.reg_status = here ? -EIO : 0;
    REFUSED(mrcache_window_allocate(cache, &world, &transport, 64, RIGHTS, &window),
            MRCACHE_ERR_REGISTRAR_FAILED, "rank ");
    CHECK(!window && mrcache_last_errno() == EIO);
    recovers(culprit);

#define BAD(call, words) \
    REFUSED(call, MRCACHE_ERR_BAD_ARGUMENT, words); \
    recovers(culprit)
#define BAD_TRANSPORT(change, words) \
    do { \
        mrcache_transport_t wrong = transport; \
        if (here) wrong.change; \
        BAD(mrcache_window_create_dynamic(cache, &world, &wrong, &window), words); \
    } while (0)
    BAD(mrcache_window_allocate(here ? NULL : cache, &world, &transport, 8, 0, &window), "`cache`");
    BAD(mrcache_window_allocate(cache, &world, here ? NULL : &transport, 8, 0, &window), "`transp");
    BAD(mrcache_window_allocate(cache, &world, &transport, 8, 0, here ? NULL : &window), "`window");
    BAD(mrcache_window_allocate(cache, &world, &transport, 8, here << 9, &window), "rights");
    BAD(mrcache_window_create(cache, &world, &transport, here ? NULL : pids, 8, 0, &window), "null");
    BAD_TRANSPORT(struct_size = 8, "struct_size");
    BAD_TRANSPORT(remote_key = NULL, "remote_key");
    BAD_TRANSPORT(read = NULL, "`read`");
    BAD_TRANSPORT(flags = MRCACHE_TRANSPORT_PROCESS_READ, "`read`");
    BAD_TRANSPORT(flags = 64, "flags");
    BAD_TRANSPORT(flags = MRCACHE_TRANSPORT_PROCESS_READ | MRCACHE_TRANSPORT_OFFSETS, "virtual");
    BAD_TRANSPORT(capacity = 1 << 30, "capacity");

    OK(mrcache_window_allocate(cache, &world, &transport, 64, RIGHTS, &window));
    REFUSED(mrcache_window_free(here ? &none : &window, &world), MRCACHE_ERR_BAD_ARGUMENT, "null");
    ledger.dereg_status = here ? -EBUSY : 0;
    REFUSED(mrcache_window_free(&window, &world), MRCACHE_ERR_REGISTRAR_FAILED, "rank ");
    CHECK(!window);
    recovers(culprit);

    OK(mrcache_window_agree(&world, NULL));
    REFUSED(mrcache_window_agree(&world, here ? "no QP" : NULL), MRCACHE_ERR_WINDOW_RANK_FAILED, "no QP");
    recovers(culprit);
}

static int broken_reduce(void *context, int64_t *values, size_t count) {
    return (void)context, (void)values, (void)count, -ECOMM;
}

static void bad_groups_and_mismatched_calls_are_refused(void) {
    mrcache_window_t *window;
    mrcache_group_t group = mrcache_mpi_group(MPI_COMM_NULL);
    REFUSED(mrcache_window_agree(&group, NULL), MRCACHE_ERR_BAD_ARGUMENT, "a group of 0");
    REFUSED(mrcache_window_agree(NULL, NULL), MRCACHE_ERR_NULL_ARGUMENT, "`group`");
    CHECK_EQ(mrcache_window_last_rank(), -1);
    group = world, group.reduce_min = broken_reduce;
    REFUSED(mrcache_window_create_dynamic(cache, &group, &transport, &window), MRCACHE_ERR_WINDOW_GROUP,
            "reduction failed");
    REFUSED(me ? mrcache_window_create_dynamic(cache, &world, &transport, &window)
               : mrcache_window_allocate(cache, &world, &transport, 8, RIGHTS, &window),
            MRCACHE_ERR_WINDOW_MISMATCH, "makes a dynamic window");
    recovers(0);
    REFUSED(me ? mrcache_window_agree(&world, NULL)
               : mrcache_window_allocate(cache, &world, &transport, 8, RIGHTS, &window),
            MRCACHE_ERR_WINDOW_MISMATCH, "makes a fixed window");
    recovers(1);
}

static void fixed_windows_resolve_offsets(void) {
    mrcache_window_t *window;
    mrcache_handle_t *handle;
    uint64_t addr, key, len, keys[MAX_RANKS];
    void *base;
    OK(mrcache_window_allocate(cache, &world, &transport, me * 64, RIGHTS, &window));
    OK(mrcache_window_base(window, &base));
    OK(mrcache_window_handle(window, &handle));
    CHECK(!base == !me && !handle == !me);
    share((uintptr_t)mrcache_key(handle), keys);
    mrcache_release(handle);
    OK(mrcache_window_len(window, next, &len));
    CHECK_EQ(len, next * 64);
    REFUSED(mrcache_window_resolve(window, next, len, 1, &addr, &key), MRCACHE_ERR_WINDOW_OUT_OF_RANGE,
            "outside");
    if (next) {
        OK(mrcache_window_resolve(window, next, 16, 8, &addr, &key));
        CHECK_EQ(key, key_for(next, keys[next]));
        put(next, addr, 40 + next);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(!me || ((uint64_t *)base)[2] == 40u + me);
    REFUSED(mrcache_window_detach(window, base), MRCACHE_ERR_BAD_ARGUMENT, "this is fixed");
    OK(mrcache_window_free(&window, &world));

    mrcache_group_t alone = mrcache_mpi_group(MPI_COMM_SELF);
    mrcache_transport_t by_offset = transport;
    by_offset.flags = MRCACHE_TRANSPORT_OFFSETS;
    OK(mrcache_window_create(cache, &alone, &by_offset, keys, sizeof keys, RIGHTS, &window));
    OK(mrcache_window_resolve(window, 0, 24, 8, &addr, &key));
    CHECK_EQ(addr, 24);
    mrcache_window_drop(window);
    mrcache_window_drop(NULL);
    CHECK_EQ(ledger.regs, ledger.deregs);
}

static void dynamic_windows_resolve_addresses(mrcache_transport_t chosen) {
    static uint64_t words[8];
    mrcache_window_t *window;
    uint64_t addr, key, value, places[MAX_RANKS];
    chosen.capacity = 2;
    OK(mrcache_window_create_dynamic(cache, &world, &chosen, &window));
    OK(mrcache_window_attach(window, words, 16, RIGHTS, MRCACHE_ACQUIRE_UNCACHED));
    OK(mrcache_window_resolve(window, me, (uintptr_t)words, 8, &addr, &key));
    CHECK_EQ(key, key_for(me, ledger.regs));
    put(me, addr, 7);
    CHECK(!get(&me, me, addr, key, &value, 8) && value == 7);

    REFUSED(mrcache_window_attach(window, words + 1, 16, RIGHTS, 0), MRCACHE_ERR_WINDOW_OVERLAP, "overlap");
    REFUSED(mrcache_window_attach(window, words + 2, 8, 0, 8), MRCACHE_ERR_BAD_ARGUMENT, "flags");
    OK(mrcache_window_attach(window, words + 2, 16, RIGHTS, 0));
    REFUSED(mrcache_window_attach(window, words + 4, 8, 0, 0), MRCACHE_ERR_WINDOW_TABLE_FULL, "2 regions");
    REFUSED(mrcache_window_len(window, 0, &value), MRCACHE_ERR_BAD_ARGUMENT, "this is dynamic");
    share((uintptr_t)words, places);

#define RESOLVE(offset, len) mrcache_window_resolve(window, next, places[next] + offset, len, &addr, &key)
    REFUSED(RESOLVE(8, 16), MRCACHE_ERR_WINDOW_OUT_OF_RANGE, "one region");
    CHECK_EQ(mrcache_window_last_rank(), next);
    key = 1;
    REFUSED(mrcache_window_resolve(window, 0, 0, 0, NULL, &key), MRCACHE_ERR_NULL_ARGUMENT, "addr");
    CHECK(!key);
    REFUSED(mrcache_window_resolve(window, -1, 0, 0, &addr, &key), MRCACHE_ERR_BAD_ARGUMENT, "rank");
    if (chosen.read) {
        read_status = -ETIMEDOUT;
        REFUSED(RESOLVE(16, 8), MRCACHE_ERR_WINDOW_READ, "reading its table");
        CHECK_EQ(mrcache_last_errno(), ETIMEDOUT);
        read_status = 0;
    }
    OK(RESOLVE(24, 8));
    put(next, addr, 100 + chosen.flags + next);
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK_EQ(words[3], 100 + chosen.flags + me);

    OK(mrcache_window_detach(window, words + 2));
    REFUSED(mrcache_window_detach(window, words + 2), MRCACHE_ERR_WINDOW_NOT_ATTACHED, "no attached");
    MPI_Barrier(MPI_COMM_WORLD);
    REFUSED(RESOLVE(24, 8), MRCACHE_ERR_WINDOW_NOT_ATTACHED, "not attached");
    OK(mrcache_window_free(&window, &world));
}

static void the_cause_of_a_refused_registration_is_named(void) {
    mrcache_window_t *window;
    char *page = map_at(NULL, 4096);
    CHECK(!mprotect(page, 4096, PROT_NONE));
    ledger.reg_status = me == 1 ? -EFAULT : 0;
    REFUSED(mrcache_window_create(cache, &world, &transport, page, 8, RIGHTS, &window),
            MRCACHE_ERR_PROTECTED, "rank 1");
    CHECK_EQ(mrcache_window_last_rank(), 1);
    REFUSED(mrcache_window_create(cache, &world, &transport, (void *)4096, 8, RIGHTS, &window),
            MRCACHE_ERR_UNMAPPED, "rank 1");
    ledger.reg_status = 0;
    REFUSED(mrcache_flush(NULL), MRCACHE_ERR_NULL_ARGUMENT, "null");
    CHECK_EQ(mrcache_window_last_rank(), -1);
    CHECK(!mrcache_flush(cache) && ledger.regs == ledger.deregs);
}

static void a_forked_child_can_only_drop_a_window(void) {
    mrcache_window_t *fixed, *dynamic;
    OK(mrcache_window_allocate(cache, &world, &transport, 64, RIGHTS, &fixed));
    OK(mrcache_window_create_dynamic(cache, &world, &transport, &dynamic));
    int status, deregs = ledger.deregs;
    pid_t child = fork();
    if (!child) {
        void *base;
        uint64_t addr, key;
        mrcache_group_t broken = world;
        broken.reduce_min = broken_reduce;
#define FORKED(call) REFUSED(call, MRCACHE_ERR_FORKED, "forked")
        FORKED(mrcache_window_base(fixed, &base));
        FORKED(mrcache_window_resolve(dynamic, next, 8, 8, &addr, &key));
        FORKED(mrcache_window_attach(dynamic, pids, 8, RIGHTS, 0));
        FORKED(mrcache_window_free(&fixed, &broken));
        CHECK(fixed);
        mrcache_window_drop(fixed), mrcache_window_drop(dynamic);
        _exit(ledger.deregs != deregs);
    }
    CHECK(waitpid(child, &status, 0) == child && !status);
    OK(mrcache_window_free(&fixed, &world));
    OK(mrcache_window_free(&dynamic, &world));
}

static void a_window_keeps_its_cache_open(void) {
    mrcache_window_t *window;
    OK(mrcache_window_create_dynamic(cache, &world, &transport, &window));
    mrcache_close(cache);
    OK(mrcache_window_attach(window, pids, 8, RIGHTS, 0));
    CHECK_EQ(ledger.destroys, 0);
    OK(mrcache_window_free(&window, &world));
    CHECK_EQ(ledger.destroys, 1);
}

int main(void) {
    MPI_Init(NULL, NULL);
    world = mrcache_mpi_group(MPI_COMM_WORLD);
    CHECK(world.size >= 2 && world.size <= MAX_RANKS);
    me = world.rank, next = (me + 1) % world.size;
    share(getpid(), pids);
    cache = ledger_open(&ledger, NULL);

    for (int culprit = 0; culprit < world.size; culprit++) one_rank_fails(culprit);
    bad_groups_and_mismatched_calls_are_refused();
    the_cause_of_a_refused_registration_is_named();
    a_forked_child_can_only_drop_a_window();
    fixed_windows_resolve_offsets();
    mrcache_transport_t built_in = transport;
    built_in.read = NULL, built_in.flags = MRCACHE_TRANSPORT_PROCESS_READ;
    dynamic_windows_resolve_addresses(transport);
    dynamic_windows_resolve_addresses(built_in);
    a_window_keeps_its_cache_open();
    MPI_Finalize();
    puts("finished");
    return 0;
}
