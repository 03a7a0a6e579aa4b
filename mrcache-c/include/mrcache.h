/*
 * mrcache: a cache of RDMA memory registrations.
 * Generated from the Rust source by mrcache-c/generate-header.sh.
 *
 * These rules hold unless a function says otherwise.
 *
 * Results    A function that returns `int` returns 0 or a negative MRCACHE_ERR_ code, which never
 *            changes its meaning. mrcache_last_error() then has the details.
 * Pointers   They are only borrowed for the call. A null one gives MRCACHE_ERR_NULL_ARGUMENT.
 * Structs    Zero a struct and set its `struct_size` to its `sizeof`, also when the library is to
 *            fill it. One from an older header is accepted, as is one from a newer header if all
 *            that this library does not know of it is zero. Any other size gives
 *            MRCACHE_ERR_STRUCT_SIZE.
 * Threads    Any thread may call any function, several at once, but not from a signal handler.
 *            A thread must not be cancelled while it is inside the library.
 * Callbacks  They must return: no exception, longjmp or pthread_exit may leave one.
 * Stack      A call takes at most 10 KiB, besides what its callbacks and the vendors' libraries take,
 *            so it fits a thread of PTHREAD_STACK_MIN. The hooks add at most 2 KiB to a memory call
 *            of the shared libc, and 5 KiB to any other.
 */

#ifndef MRCACHE_H
#define MRCACHE_H

#include <stddef.h>
#include <stdint.h>

/**
 * A cache of the registrations of one registrar.
 */
typedef struct mrcache mrcache_t;

/**
 * Keeps one registration valid until it is released. The pointer fits a work request's `wr_id`.
 * Two handles on one registration need not be equal.
 */
typedef struct mrcache_handle mrcache_handle_t;

/* As in <infiniband/verbs.h>. */
struct ibv_pd;
struct ibv_mr;

/* Spares the calls of a hit a jump each. */
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 6
#define MRCACHE_HOT_ __attribute__((noplt))
#else
#define MRCACHE_HOT_
#endif

/**
 * The header's major version.
 */
#define MRCACHE_VERSION_MAJOR 0

/**
 * The header's minor version.
 */
#define MRCACHE_VERSION_MINOR 1

/**
 * The header's patch level.
 */
#define MRCACHE_VERSION_PATCH 1

/**
 * Success.
 */
#define MRCACHE_OK 0

/**
 * A pointer argument, or a required callback, is null.
 */
#define MRCACHE_ERR_NULL_ARGUMENT -1

/**
 * An argument has a value that the function does not take.
 */
#define MRCACHE_ERR_BAD_ARGUMENT -2

/**
 * A struct is too short, or sets fields that this library does not know.
 */
#define MRCACHE_ERR_STRUCT_SIZE -3

/**
 * The access rights have an unknown bit.
 */
#define MRCACHE_ERR_BAD_ACCESS -4

/**
 * The text does not fit the buffer.
 */
#define MRCACHE_ERR_TRUNCATED -5

/**
 * The library has met a bug of its own.
 */
#define MRCACHE_ERR_INTERNAL -6

/**
 * The request has no bytes.
 */
#define MRCACHE_ERR_ZERO_LENGTH -7

/**
 * The range runs past the end of the address space.
 */
#define MRCACHE_ERR_RANGE_WRAPS -8

/**
 * The request starts at address zero.
 */
#define MRCACHE_ERR_NULL_ADDRESS -9

/**
 * Part of the range is not mapped.
 */
#define MRCACHE_ERR_UNMAPPED -10

/**
 * The memory is read-only or inaccessible.
 */
#define MRCACHE_ERR_PROTECTED -11

/**
 * Pinning would exceed RLIMIT_MEMLOCK.
 */
#define MRCACHE_ERR_LOCK_LIMIT -12

/**
 * The registrar is out of memory or slots.
 */
#define MRCACHE_ERR_REGISTRAR_FULL -13

/**
 * The registrar failed.
 */
#define MRCACHE_ERR_REGISTRAR_FAILED -14

/**
 * An option has an unknown key or a bad value.
 */
#define MRCACHE_ERR_BAD_OPTION -15

/**
 * A monitor that was asked for cannot start.
 */
#define MRCACHE_ERR_MONITOR_UNAVAILABLE -16

/**
 * The memory migrates between host and device.
 */
#define MRCACHE_ERR_MANAGED_MEMORY -17

/**
 * The memory is not of the stated kind, or its driver cannot answer.
 */
#define MRCACHE_ERR_DEVICE -18

/**
 * The object belongs to the parent of this forked process.
 */
#define MRCACHE_ERR_FORKED -19

/**
 * The cache or another handle still has the registration.
 */
#define MRCACHE_ERR_STILL_HELD -20

/**
 * The system denied the library memory or a thread.
 */
#define MRCACHE_ERR_SYSTEM -21

/**
 * The request is longer than the largest registration that the registrar declares.
 */
#define MRCACHE_ERR_TOO_LARGE -22

/**
 * The cache was closed before a request in the background had begun.
 */
#define MRCACHE_ERR_CLOSED -23

/**
 * For `mrcache_acquire_with`: whatever kind the memory turns out to be.
 */
#define MRCACHE_MEMORY_UNKNOWN 0

/**
 * Ordinary host memory.
 */
#define MRCACHE_MEMORY_HOST 1

/**
 * Host memory that a GPU driver has pinned. It is cached as host memory.
 */
#define MRCACHE_MEMORY_PINNED_HOST 2

/**
 * Memory of a CUDA device.
 */
#define MRCACHE_MEMORY_CUDA 3

/**
 * Memory of a HIP device.
 */
#define MRCACHE_MEMORY_HIP 4

/**
 * Memory that migrates between host and device. Only a registrar that says so can take it.
 */
#define MRCACHE_MEMORY_MANAGED 5

/**
 * Memory of any other vendor's device is this plus a number below 65536. Its monitor, or the
 * transport that states the kind, chooses the number. The cache gives it no meaning.
 */
#define MRCACHE_MEMORY_OTHER 65536

/**
 * The local device may read. Every registration allows this.
 */
#define MRCACHE_ACCESS_LOCAL_READ 0

/**
 * The local device may write.
 */
#define MRCACHE_ACCESS_LOCAL_WRITE 1

/**
 * A peer may write.
 */
#define MRCACHE_ACCESS_REMOTE_WRITE 2

/**
 * A peer may read.
 */
#define MRCACHE_ACCESS_REMOTE_READ 4

/**
 * A peer may use atomic operations.
 */
#define MRCACHE_ACCESS_REMOTE_ATOMIC 8

/**
 * In a request's `flags`: `dmabuf_fd` and `dmabuf_offset` are set.
 */
#define MRCACHE_REQUEST_DMABUF 1

/**
 * In a registrar's `flags`: a registration can do all that one with fewer rights can. This makes
 * `rights=any` the default.
 */
#define MRCACHE_REGISTRAR_NESTED_RIGHTS 1

/**
 * In a registrar's `flags`: it may be called from a fork handler, because none of its locks is
 * held across a `fork`. This makes `fork=unpin` the default.
 */
#define MRCACHE_REGISTRAR_UNPIN_AT_FORK 2

/**
 * In a registrar's `flags`: `reg` makes each page of host memory resident, as it does without
 * on-demand paging. Untouched memory is then backed with huge pages from the first miss on.
 */
#define MRCACHE_REGISTRAR_PINS_PAGES 4

/**
 * In a registrar's `flags`: a peer that gets the key for a part of a device allocation may reach
 * all of it. This makes `whole_allocations=on` the default.
 */
#define MRCACHE_REGISTRAR_WIDE_REMOTE_RIGHTS 8

/**
 * In a registrar's `flags`: its registrations follow managed memory as that migrates, by on-demand
 * paging for example. Such memory is then cached, and no longer refused.
 */
#define MRCACHE_REGISTRAR_MANAGED_MEMORY 16

/**
 * In a registrar's `flags`: whenever `reg` is given a dma-buf, it registers that or fails. It never
 * falls back on the address. Only then does one registration take in a whole run of mappings.
 */
#define MRCACHE_REGISTRAR_USES_DMABUF 32

/**
 * In a registrar's `flags`: keys must start and end with the buffer. The cache then rounds and
 * merges nothing, and still keeps the registrations. A request that names a remote right is served
 * only by a registration of exactly its bytes, or by a pool. Any other may lie inside an earlier one.
 */
#define MRCACHE_REGISTRAR_EXACT_RANGES 64

/**
 * Registers exactly the given bytes, for this request alone: for a key that goes to a peer who
 * must see no more. The last release deregisters at once.
 */
#define MRCACHE_ACQUIRE_UNCACHED 1

/**
 * The memory is of the stated kind, on a device, and you pass each free of it to `mrcache_report`
 * before the address can be reused. It is then cached with no monitor, and no driver is asked about
 * it. A free that is not reported leaves a stale entry.
 */
#define MRCACHE_ACQUIRE_REPORTED 4

/**
 * Beside MRCACHE_ACQUIRE_REPORTED, the flags have the device's ordinal, shifted left by this.
 */
#define MRCACHE_ACQUIRE_DEVICE_SHIFT 16

/**
 * Only in `mrcache_acquire_options_t`: its `dmabuf_fd` and `dmabuf_offset` are set.
 */
#define MRCACHE_ACQUIRE_DMABUF 2

/**
 * The caller asked for an uncached registration.
 */
#define MRCACHE_UNCACHED_REQUESTED 1

/**
 * No monitor for this kind of memory is running.
 */
#define MRCACHE_UNCACHED_NO_MONITOR 2

/**
 * The monitors cannot watch this memory.
 */
#define MRCACHE_UNCACHED_UNWATCHABLE 3

/**
 * It alone exceeds `max_entries` or `max_bytes`. While it is held, it serves other requests too.
 */
#define MRCACHE_UNCACHED_OVER_LIMIT 4

/**
 * An event, or another thread's miss, got in the way.
 */
#define MRCACHE_UNCACHED_RACED 5

/**
 * The buffer does not fit under the allocator's bound.
 */
#define MRCACHE_ERR_ALLOCATOR_FULL -400

/**
 * Events may have been missed: anything in the range may have changed.
 */
#define MRCACHE_CAUSE_UNKNOWN 0

/**
 * The range is unmapped, or moved away.
 */
#define MRCACHE_CAUSE_UNMAPPED 1

/**
 * The range is newly mapped, perhaps over something else.
 */
#define MRCACHE_CAUSE_MAPPED 2

/**
 * The mapping stays, and its pages are dropped.
 */
#define MRCACHE_CAUSE_DISCARDED 3

/**
 * An allocator or a device driver has freed the range.
 */
#define MRCACHE_CAUSE_FREED 4

/**
 * A bug in the library.
 */
#define MRCACHE_LOG_ERROR 1

/**
 * Trouble that no call returns: no monitor starts, one stops, a deregistration fails.
 */
#define MRCACHE_LOG_WARN 2

/**
 * Monitors that start, and why others do not.
 */
#define MRCACHE_LOG_INFO 3

/**
 * Each miss, eviction and refusal. A hit is never logged.
 */
#define MRCACHE_LOG_DEBUG 4

/**
 * libibverbs cannot be loaded.
 */
#define MRCACHE_ERR_VERBS_NO_LIBRARY -100

/**
 * libibverbs is too old for what was asked.
 */
#define MRCACHE_ERR_VERBS_TOO_OLD -101

/**
 * The handle is from a cache that was not opened on a protection domain.
 */
#define MRCACHE_ERR_VERBS_FOREIGN_HANDLE -102

/**
 * Lets the NIC reorder its accesses to memory. Then only a completion shows that data has arrived.
 */
#define MRCACHE_VERBS_RELAXED_ORDERING 1

/**
 * A rank reported a failure to `mrcache_window_agree`.
 */
#define MRCACHE_ERR_WINDOW_RANK_FAILED -200

/**
 * The ranks made different collective calls, or freed different windows.
 */
#define MRCACHE_ERR_WINDOW_MISMATCH -201

/**
 * A callback of the group failed. Only this rank may know.
 */
#define MRCACHE_ERR_WINDOW_GROUP -202

/**
 * A one-sided read failed.
 */
#define MRCACHE_ERR_WINDOW_READ -203

/**
 * No region is attached at the address.
 */
#define MRCACHE_ERR_WINDOW_NOT_ATTACHED -204

/**
 * The range runs past the end of its region or window.
 */
#define MRCACHE_ERR_WINDOW_OUT_OF_RANGE -205

/**
 * The range overlaps an attached region.
 */
#define MRCACHE_ERR_WINDOW_OVERLAP -206

/**
 * The window's table holds as many regions as it can.
 */
#define MRCACHE_ERR_WINDOW_TABLE_FULL -207

/**
 * The target stayed in the middle of an update until the timeout.
 */
#define MRCACHE_ERR_WINDOW_BUSY -208

/**
 * The target's table is damaged, or gone.
 */
#define MRCACHE_ERR_WINDOW_CORRUPT_TABLE -209

/**
 * The target's table has a version that this library cannot read.
 */
#define MRCACHE_ERR_WINDOW_NEWER_TABLE -210

/**
 * Remote addresses count from the start of their registration, and are not virtual addresses.
 */
#define MRCACHE_TRANSPORT_OFFSETS 1

/**
 * Tables are read with `process_vm_readv`, in place of `read`. Set it on all ranks or on none,
 * and not with MRCACHE_TRANSPORT_OFFSETS.
 */
#define MRCACHE_TRANSPORT_PROCESS_READ 2

/**
 * UCX or libfabric cannot be loaded or fed. It keeps its own monitor, and may stay loaded.
 */
#define MRCACHE_ERR_PEER -300

/**
 * A request that is being served in the background.
 */
typedef struct mrcache_acquiring mrcache_acquiring_t;

/**
 * Hands out buffers in huge pages that stay registered.
 */
typedef struct mrcache_allocator mrcache_allocator_t;

/**
 * One such buffer. The pointer fits a work request's `wr_id`.
 */
typedef struct mrcache_buffer mrcache_buffer_t;

/**
 * A registration that the caller has made outright.
 */
typedef struct mrcache_pool mrcache_pool_t;

/**
 * Keeps a callback subscribed to events.
 */
typedef struct mrcache_subscription mrcache_subscription_t;

/**
 * Memory that the ranks of a group expose to each other: fixed, or dynamic.
 * In a forked child every call on it but `mrcache_window_drop` gives MRCACHE_ERR_FORKED.
 */
typedef struct mrcache_window mrcache_window_t;

/**
 * What a registrar is asked to register. It lasts until the callback returns.
 */
typedef struct {
    /**
     * The library's size of this struct, which may grow.
     */
    size_t struct_size;
    /**
     * The first byte. A cached registration has whole pages, or on a device the whole allocation,
     * unless `reg` has just refused those or the caller has brought a dma-buf.
     */
    void *addr;
    /**
     * The number of bytes.
     */
    size_t len;
    /**
     * MRCACHE_ACCESS_ bits: the caller's, and under `rights=any` perhaps those of an entry that it
     * replaces.
     */
    uint32_t access;
    /**
     * MRCACHE_REQUEST_ bits. Ignore those that you do not know.
     */
    uint32_t flags;
    /**
     * An MRCACHE_MEMORY_ kind.
     */
    uint32_t kind;
    /**
     * The driver's ordinal of the device, or -1 for host memory.
     */
    int32_t device;
    /**
     * The caller's dma-buf, or else device memory as one. It is -1 if there is none, and in
     * `retired`. The library closes it when `reg` returns.
     */
    int dmabuf_fd;
    /**
     * Where `addr` lies in the dma-buf.
     */
    uint64_t dmabuf_offset;
    /**
     * The caller's tag, or 0.
     */
    uint64_t tag;
    /**
     * The caller's argument, or null. It is null in `retired`.
     */
    void *argument;
} mrcache_request_t;

/**
 * Makes and undoes registrations.
 *
 * The callbacks run on any thread that calls the library, and on the cache's background thread,
 * several at once, and never under a lock of the library. They may allocate, unmap and call the
 * cache. A call to this cache or a release may deregister, so make none while holding a lock that
 * `dereg` or `retired` takes. Calls to other caches never come here.
 *
 * The last fields declare what only the registrar knows. Zero declares nothing.
 *
 * In a forked child `reg` is called with the same `context`. What the child inherited is never
 * deregistered or destroyed there.
 */
typedef struct {
    /**
     * `sizeof` this struct. It may end after any field from `dereg` on.
     */
    size_t struct_size;
    /**
     * Passed to each callback.
     */
    void *context;
    /**
     * Registers the request, and sets `*key` to any value. Returns 0, or `-errno` with nothing
     * pinned. After ENOMEM, EAGAIN, ENOBUFS, ENOSPC or EDQUOT the cache evicts and tries again.
     * The last two say that the slots are this registrar's own, so that no other cache is asked.
     */
    int (*reg)(void *context, const mrcache_request_t *request, void **key);
    /**
     * Undoes a registration that no handle holds. Returns 0 or `-errno`, and is not tried again.
     */
    int (*dereg)(void *context, void *key);
    /**
     * Optional. The last call: the cache is closed, and all is deregistered.
     */
    void (*destroy)(void *context);
    /**
     * Optional. Says, once and before `dereg`, that a cached registration will serve no new
     * request. Handles may still hold it. This is the moment to tell peers who have its key.
     */
    void (*retired)(void *context, void *key, const mrcache_request_t *request);
    /**
     * A power of two at whose multiples registrations should start and end. The cache rounds
     * requests out to it, and falls back on less only if `reg` refuses that.
     */
    size_t alignment;
    /**
     * `reg` is never asked for more bytes. A longer request gives MRCACHE_ERR_TOO_LARGE.
     */
    size_t largest_registration;
    /**
     * How many registrations the device has room for. It is the default of `max_entries`.
     */
    size_t most_registrations;
    /**
     * How many times the kernel charges each registration to RLIMIT_MEMLOCK: once for each
     * protection domain. The default of `max_bytes` allows for that.
     */
    uint32_t lock_charges;
    /**
     * MRCACHE_REGISTRAR_ bits.
     */
    uint32_t flags;
} mrcache_registrar_t;

/**
 * What a handle holds.
 */
typedef struct {
    /**
     * `sizeof` this struct.
     */
    size_t struct_size;
    /**
     * The first byte that the registration covers, and so that its key exposes.
     */
    void *addr;
    /**
     * The number of bytes that it covers.
     */
    size_t len;
    /**
     * MRCACHE_ACCESS_ bits.
     */
    uint32_t access;
    /**
     * An MRCACHE_MEMORY_ kind.
     */
    uint32_t kind;
    /**
     * The driver's ordinal of the device, or -1 for host memory.
     */
    int32_t device;
    /**
     * An MRCACHE_UNCACHED_ reason if the cache will not keep it, or else 0.
     */
    uint32_t uncached;
    /**
     * 1 if it was cached and serves no new request. It is still valid, unless inherited by a fork.
     */
    uint32_t retired;
    /**
     * Zero.
     */
    uint32_t reserved;
} mrcache_handle_info_t;

/**
 * How one request departs from the usual. Zero is the default of each field.
 */
typedef struct {
    /**
     * `sizeof` this struct.
     */
    size_t struct_size;
    /**
     * MRCACHE_ACQUIRE_ bits.
     */
    uint32_t flags;
    /**
     * An MRCACHE_MEMORY_ kind, as for `mrcache_acquire_with`.
     */
    uint32_t kind;
    /**
     * Keeps the request apart from those with another tag: they neither serve it nor merge with it.
     * It might stand for a set of NICs, or for flags. The registrar gets it.
     */
    uint64_t tag;
    /**
     * The registrar gets it if the request misses. It plays no part in finding an entry.
     */
    void *argument;
    /**
     * Where the request's first byte lies in the dma-buf.
     */
    uint64_t dmabuf_offset;
    /**
     * A dma-buf that has the bytes. It stays yours, and may be closed once the call has returned.
     * Only a request that names the same dma-buf at the same addresses is served by the entry, so
     * it is never stale. That costs each request an `fstat`. The entry keeps the memory in use until
     * it is evicted, or is retired by a monitor, `mrcache_invalidate` or `mrcache_reclaim_freed`.
     */
    int dmabuf_fd;
    /**
     * Zero.
     */
    uint32_t reserved;
} mrcache_acquire_options_t;

/**
 * A cache's counts since it was opened, or since the fork that made this process.
 */
typedef struct {
    /**
     * `sizeof` this struct.
     */
    size_t struct_size;
    /**
     * Requests served by a registration that was already there.
     */
    uint64_t hits;
    /**
     * Requests that went to the registrar, the uncached and the failed ones included.
     */
    uint64_t misses;
    /**
     * Misses whose registration was widened to take in overlapping entries.
     */
    uint64_t merges;
    /**
     * Entries retired to make room.
     */
    uint64_t evictions;
    /**
     * Entries retired by an event or by `mrcache_invalidate`.
     */
    uint64_t invalidations;
    /**
     * Deregistrations that failed.
     */
    uint64_t failed_deregistrations;
    /**
     * Registrations that exist now: cached, retired but not yet reclaimed, and uncached.
     */
    uint64_t registrations;
    /**
     * The sum of their lengths.
     */
    uint64_t pinned_bytes;
    /**
     * Requests served with MRCACHE_UNCACHED_REQUESTED.
     */
    uint64_t uncached_requested;
    /**
     * Requests served with MRCACHE_UNCACHED_NO_MONITOR.
     */
    uint64_t uncached_no_monitor;
    /**
     * Requests served with MRCACHE_UNCACHED_UNWATCHABLE.
     */
    uint64_t uncached_unwatchable;
    /**
     * Requests served with MRCACHE_UNCACHED_OVER_LIMIT.
     */
    uint64_t uncached_over_limit;
    /**
     * Requests served with MRCACHE_UNCACHED_RACED.
     */
    uint64_t uncached_raced;
} mrcache_counters_t;

/**
 * Hears that the pages of a range may have changed, for an MRCACHE_CAUSE_ reason.
 * The range may reach beyond the subscribed one.
 */
typedef void (*mrcache_event_fn)(void *context, void *addr, size_t len, uint32_t cause);

/**
 * Gets a message, with no final newline, which lasts until it returns.
 */
typedef void (*mrcache_log_fn)(void *context, uint32_t level, const char *message);

/**
 * How `mrcache_verbs_open_with` is to register.
 */
typedef struct {
    /**
     * `sizeof` this struct.
     */
    size_t struct_size;
    /**
     * The domains, usually one for each NIC. A request is registered with all or with none.
     */
    struct ibv_pd *const *pds;
    /**
     * How many there are, from 1 to 64.
     */
    uint32_t pd_count;
    /**
     * MRCACHE_VERBS_ bits.
     */
    uint32_t flags;
    /**
     * Optional. Says once, before it is deregistered, that a cached registration with a remote
     * right has retired: the moment to tell peers. `rkeys` has one for each domain. It runs on the
     * background thread or inside a call to the library, never inside `free` or `munmap`.
     */
    void (*retired)(void *context, void *addr, size_t len, const uint32_t *rkeys);
    /**
     * Passed to `retired`.
     */
    void *context;
} mrcache_verbs_t;

/**
 * The ranks that share a window. `mrcache_mpi.h` makes one from an MPI communicator.
 * The callbacks return 0 or a negative `errno`, and run only inside a collective call.
 */
typedef struct {
    /**
     * `sizeof` this struct.
     */
    size_t struct_size;
    /**
     * Passed to the callbacks.
     */
    void *context;
    /**
     * The caller's rank, from 0.
     */
    int rank;
    /**
     * The number of ranks.
     */
    int size;
    /**
     * Replaces each of `count` values with its minimum over all ranks.
     */
    int (*reduce_min)(void *context, int64_t *values, size_t count);
    /**
     * Fills `all` with every rank's `len` bytes at `mine`, in rank order.
     */
    int (*gather)(void *context, const void *mine, size_t len, void *all);
} mrcache_group_t;

/**
 * What a window needs of the transport. The callbacks run on the threads that call the window.
 */
typedef struct {
    /**
     * `sizeof` this struct.
     */
    size_t struct_size;
    /**
     * Passed to the callbacks.
     */
    void *context;
    /**
     * Required: turns what `mrcache_key` gives into what a peer needs, such as an `rkey`.
     */
    uint64_t (*remote_key)(void *context, void *key);
    /**
     * For dynamic windows: reads `len` bytes of another rank into unregistered memory, waits for
     * them, and returns 0 or a negative `errno`. It may attach, detach and resolve.
     */
    int (*read)(void *context, int rank, uint64_t addr, uint64_t key, void *into, size_t len);
    /**
     * MRCACHE_TRANSPORT_ bits.
     */
    uint32_t flags;
    /**
     * How many regions this rank can attach, up to 1048576. 0 means 4096.
     */
    uint32_t capacity;
    /**
     * How long a lookup retries while its target is in mid-update. 0 means 5 seconds.
     */
    uint64_t timeout_ms;
} mrcache_transport_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The version of the library that is running, such as "0.1.0".
 *
 * Ownership: the text is static.
 * Threads: any, and signal handlers.
 */
const char *mrcache_version(void);

/**
 * What the calling thread's last failed call failed at, on which range, and what to do about it.
 * It is empty before the first failure. A call that succeeds does not clear it. If there is no
 * memory to keep the details, it says just that.
 *
 * Ownership: the library's, and never null. The thread's next failure overwrites it.
 * Threads: each has its own, which ends with it.
 */
const char *mrcache_last_error(void);

/**
 * The positive `errno` that the registrar or the system gave for that failure, or 0.
 *
 * Threads: each has its own.
 */
int mrcache_last_errno(void);

/**
 * A few words for a code. `mrcache_last_error` says more.
 *
 * Ownership: the text is static, and never null.
 * Threads: any, and signal handlers.
 */
const char *mrcache_strerror(int code);

/**
 * Says what `addr` points to: an MRCACHE_MEMORY_ kind, and the driver's ordinal of the device,
 * or -1 for host memory. It asks the GPU drivers that the process is using, and starts none.
 * An address that none of them knows is host memory.
 *
 * Ownership: nothing is kept.
 * Threads: any.
 */
int mrcache_classify(const void *addr, uint32_t *kind, int32_t *device);

/**
 * Starts the chosen monitors, and opens an empty cache. On failure `*cache` is null.
 *
 * `options` is null or "key=value,key=value", in at most 4096 bytes. It overrides the
 * environment's MRCACHE_KEY variables, but "key?=value" is a default that yields to them.
 * The keys are `monitors`, `max_entries`, `max_bytes`,
 * `rights`, `fork`, `background`, `huge_pages`, `whole_allocations`,
 * `trust_files` and `strict`.
 *
 * Ownership: the struct is copied. Its `context` must last until `destroy`, which is not called
 * if this fails. Pass the cache to `mrcache_close`, or just exit.
 * Threads: any. It reads the environment, so no thread may be changing that.
 */
int mrcache_open(const mrcache_registrar_t *registrar, const char *options, mrcache_t **cache);

/**
 * Closes the cache, and deregisters all that no handle holds before it returns. Handles stay
 * valid: the release of the last one deregisters the rest and calls `destroy`. Null does nothing.
 * If dynamic windows are using the cache, all this waits until the last of them goes.
 *
 * Ownership: takes the cache.
 * Threads: any, once no other call on this cache is running. Not from its own registrar.
 */
void mrcache_close(mrcache_t *cache);

/**
 * Retires every entry, and deregisters those that no handle holds before it returns.
 * It goes on after a failure, and returns the first.
 *
 * Ownership: handles stay valid.
 * Threads: any.
 */
int mrcache_flush(mrcache_t *cache);

/**
 * Deregisters the retired entries that no handle holds. With `background=off`, call it regularly.
 * It goes on after a failure, and returns the first.
 *
 * Ownership: handles stay valid.
 * Threads: any.
 */
int mrcache_reclaim(mrcache_t *cache);

/**
 * Retires this cache's entries that overlap the range, for a change that no monitor can see.
 * A range that would wrap ends with the address space, so (NULL, SIZE_MAX) means everything.
 *
 * Ownership: handles stay valid.
 * Threads: any. Unless `cache` is null, also inside an allocator or a signal handler.
 */
int mrcache_invalidate(mrcache_t *cache, const void *addr, size_t len);

/**
 * Writes the names of the monitors that the cache is using now, joined by "+", or "none".
 *
 * Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
 * Threads: any.
 */
int mrcache_monitors(mrcache_t *cache, char *buffer, size_t size);

/**
 * Writes every option of the cache with its value, in the form that `mrcache_open` reads.
 *
 * Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
 * Threads: any.
 */
int mrcache_options(mrcache_t *cache, char *buffer, size_t size);

/**
 * Gets a handle on a registration that covers `len` bytes of host or device memory at `addr`,
 * and perhaps more, with the MRCACHE_ACCESS_ bits in `access`. Under `rights=any` it may have more,
 * but a request that names remote rights gets exactly those. Memory that cannot be watched is
 * registered for this request alone. On failure `*handle` is null.
 *
 * Ownership: release the handle once. It may outlive its thread and its cache, and its
 * registration stays valid whatever is freed meanwhile.
 * Threads: any. A miss calls the registrar on this thread. With `background=off` a hit may do so
 * too, to deregister.
 */
MRCACHE_HOT_
int mrcache_acquire(mrcache_t *cache,
                    const void *addr,
                    size_t len,
                    uint32_t access,
                    mrcache_handle_t **handle);

/**
 * As `mrcache_acquire`, with MRCACHE_ACQUIRE_ bits in `flags`, and an MRCACHE_MEMORY_ `kind`.
 * Both may be 0. Host memory is taken on trust, which spares a miss its calls to the GPU drivers.
 * For a device kind, an error says what is missing.
 *
 * Ownership and threads: as `mrcache_acquire`.
 */
MRCACHE_HOT_
int mrcache_acquire_with(mrcache_t *cache,
                         const void *addr,
                         size_t len,
                         uint32_t access,
                         uint32_t flags,
                         uint32_t kind,
                         mrcache_handle_t **handle);

/**
 * The key that the registrar made, or null for a null handle.
 *
 * Ownership: the registrar's. It is valid until the handle is released.
 * Threads: any, and signal handlers.
 */
MRCACHE_HOT_ void *mrcache_key(const mrcache_handle_t *handle);

/**
 * Lets go of a handle. It may call the registrar, if the registration is uncached or the cache
 * is closed or has no background thread. Null does nothing.
 *
 * Ownership: takes the handle.
 * Threads: any, not only the one that acquired it.
 */
MRCACHE_HOT_ void mrcache_release(mrcache_handle_t *handle);

/**
 * Releases the last handle of an uncached registration, and says whether it was deregistered.
 * Any other handle gives MRCACHE_ERR_STILL_HELD, and its key goes on working.
 *
 * Ownership: takes the handle, also on failure.
 * Threads: any. It calls the registrar on this thread.
 */
int mrcache_revoke(mrcache_handle_t *handle);

/**
 * Gets another handle on the same registration. On failure `*clone` is null.
 *
 * Ownership: release each of the two once.
 * Threads: any.
 */
int mrcache_clone(const mrcache_handle_t *handle, mrcache_handle_t **clone);

/**
 * Describes a handle's registration.
 *
 * Ownership: fills the caller's struct.
 * Threads: any.
 */
int mrcache_handle_info(const mrcache_handle_t *handle, mrcache_handle_info_t *info);

/**
 * Writes why the cache will not keep the handle's registration, or "" if it is cached.
 *
 * Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
 * Threads: any.
 */
int mrcache_why_uncached(const mrcache_handle_t *handle, char *buffer, size_t size);

/**
 * As `mrcache_acquire`, with any of the options. `options` may be null.
 *
 * Ownership: as `mrcache_acquire`. The options are not kept.
 * Threads: as `mrcache_acquire`.
 */
MRCACHE_HOT_
int mrcache_acquire_with_options(mrcache_t *cache,
                                 const void *addr,
                                 size_t len,
                                 uint32_t access,
                                 const mrcache_acquire_options_t *options,
                                 mrcache_handle_t **handle);

/**
 * As `mrcache_acquire_with_options` if that would be a hit. Otherwise it registers nothing, counts
 * no miss, and succeeds with a null `*handle`.
 *
 * Ownership: as `mrcache_acquire`. The options are not kept.
 * Threads: any. It does not wait for a registration that another thread is making.
 */
MRCACHE_HOT_
int mrcache_find(mrcache_t *cache,
                 const void *addr,
                 size_t len,
                 uint32_t access,
                 const mrcache_acquire_options_t *options,
                 mrcache_handle_t **handle);

/**
 * Exchanges a handle for the one pointer that all the handles of its registration are exchanged
 * for. A caller may keep that one pointer, and release it once for each handle that it stands for.
 * It is quickest straight after the hit, and where the same thread releases the handle. Otherwise
 * such handles share a count, at two atomic instructions more. Null gives null.
 *
 * Ownership: takes the handle, and gives one.
 * Threads: any.
 */
MRCACHE_HOT_ mrcache_handle_t *mrcache_canonical(mrcache_handle_t *handle);

/**
 * Deregisters one entry that no handle holds. A retired entry goes first, and otherwise the one
 * that the cache would evict next. `*evicted` becomes 1 if there was one, and 0 if not or on failure.
 *
 * Ownership: handles stay valid.
 * Threads: any. It calls the registrar on this thread.
 */
int mrcache_evict(mrcache_t *cache,
                  int *evicted);

/**
 * Registers a pool outright. The caller promises to keep its pages until `mrcache_deregister`.
 *
 * Until then it serves every request and `mrcache_find` inside it at the speed of a plain hit, in
 * any kind of memory, with any monitors or none, and whatever the limits. A request must have the
 * pool's tag and dma-buf, if it has those. Under `rights=any` it may ask for any of the pool's
 * rights, and its key then has them all. Under `rights=exact` it must ask for the same. An event on
 * its pages still retires it, as do `mrcache_flush` and `mrcache_invalidate`.
 * `options` may be null. On failure `*pool` is null.
 *
 * Ownership: pass the pool to `mrcache_deregister`. It may outlive its cache.
 * Threads: any. It calls the registrar on this thread.
 */
int mrcache_register(mrcache_t *cache,
                     const void *addr,
                     size_t len,
                     uint32_t access,
                     const mrcache_acquire_options_t *options,
                     mrcache_pool_t **pool);

/**
 * The pool's handle, for its key and its details. Null gives null.
 *
 * Ownership: the pool's, until `mrcache_deregister`. Do not release it.
 * Threads: any.
 */
const mrcache_handle_t *mrcache_pool_handle(const mrcache_pool_t *pool);

/**
 * Ends a pool's service, and deregisters it. If handles still hold it, the result is
 * MRCACHE_ERR_STILL_HELD, and it goes after the last of them. Null does nothing.
 * Like `mrcache_reclaim`, it deregisters the other retired entries too, and returns the first failure.
 *
 * Ownership: takes the pool, also on failure.
 * Threads: any. It calls the registrar on this thread.
 */
int mrcache_deregister(mrcache_pool_t *pool);

/**
 * As `mrcache_acquire_with_options`, but a miss is served on a thread of the cache's, and
 * `mrcache_acquiring_poll` gives the outcome. A request waits only behind those of about its own
 * size. It fails with `background=off`. On failure `*acquiring` is null.
 *
 * Ownership: pass `*acquiring` to `mrcache_acquiring_free`. It may outlive the cache. The memory
 * and the options' argument must last until the request has ended. A dma-buf's descriptor need not.
 * Threads: any. It does not call the registrar, and waits for no registration.
 */
int mrcache_acquire_in_background(mrcache_t *cache,
                                  const void *addr,
                                  size_t len,
                                  uint32_t access,
                                  const mrcache_acquire_options_t *options,
                                  mrcache_acquiring_t **acquiring);

/**
 * Succeeds with a null `*handle` while the request is being served. Once it has ended, one call
 * gives its handle or its error, and later ones give null again.
 *
 * Ownership: release the handle once.
 * Threads: any, one at a time. It never waits.
 */
int mrcache_acquiring_poll(mrcache_acquiring_t *acquiring, mrcache_handle_t **handle);

/**
 * Frees a request, and gives it up if it has not begun. One that has is cached as usual. Null does
 * nothing.
 *
 * Ownership: takes the request.
 * Threads: any. It does not wait for the registration.
 */
void mrcache_acquiring_free(mrcache_acquiring_t *acquiring);

/**
 * As `mrcache_acquire_in_background`, but `done` gets the outcome: MRCACHE_OK and a handle, or an
 * error's code and null, with its details in `mrcache_last_error`. If this succeeds, `done` is
 * called once, and otherwise never.
 *
 * Ownership: `done` gets the handle, to release once. `context` is passed to it.
 * Threads: any. `done` runs on the cache's thread, or on this one if the request has ended by the
 * time that this returns, as a hit has. It may call the library. It also runs in `mrcache_close`,
 * with MRCACHE_ERR_CLOSED, for a request that has not begun, and must then leave that cache alone.
 */
int mrcache_acquire_then(mrcache_t *cache,
                         const void *addr,
                         size_t len,
                         uint32_t access,
                         const mrcache_acquire_options_t *options,
                         void (*done)(void *context, int code, mrcache_handle_t *handle),
                         void *context);

/**
 * Reads the cache's counters.
 *
 * Ownership: fills the caller's struct.
 * Threads: any.
 */
int mrcache_counters(mrcache_t *cache, mrcache_counters_t *counters);

/**
 * Opens an allocator whose buffers are registered with `cache`, with the MRCACHE_ACCESS_ bits in
 * `access`. It registers chunks of 2 MiB or more as it needs them, up to `max_bytes` in all.
 * SIZE_MAX means no bound, and 0 means half of the memory that the process may use, and at most
 * RLIMIT_MEMLOCK. In a forked child it starts again, empty. On failure `*allocator` is null.
 *
 * Ownership: pass it to `mrcache_allocator_close`, or just exit. The cache may be closed first,
 * which then takes effect when the allocator and its buffers have gone.
 * Threads: any.
 */
int mrcache_allocator_open(mrcache_t *cache,
                           uint32_t access,
                           size_t max_bytes,
                           mrcache_allocator_t **allocator);

/**
 * Closes the allocator, and gives back its idle memory. Null does nothing.
 *
 * Ownership: takes the allocator. Its buffers stay valid until they are freed.
 * Threads: any, once no other call on this allocator is running. Not from the registrar.
 */
void mrcache_allocator_close(mrcache_allocator_t *allocator);

/**
 * Deregisters and unmaps each chunk that has no buffer in it. A thread does that by itself for
 * chunks that have been idle for a few seconds, unless the cache has `background=off`.
 *
 * Ownership: buffers stay valid.
 * Threads: any.
 */
int mrcache_allocator_trim(mrcache_allocator_t *allocator);

/**
 * The bytes that the allocator keeps registered now, in use or not, or 0 for null.
 *
 * Ownership: only borrows the allocator.
 * Threads: any.
 */
size_t mrcache_allocator_reserved_bytes(const mrcache_allocator_t *allocator);

/**
 * Gets a buffer of `len` bytes, which are zeroes or what an earlier buffer has left. It is aligned
 * to 256 bytes, and to 4,096 if it is that long. On failure `*buffer` is null.
 *
 * Ownership: free the buffer once, after the device has finished with it.
 * Threads: any. If no chunk has room, it calls the registrar on this thread.
 */
int mrcache_alloc(mrcache_allocator_t *allocator, size_t len, mrcache_buffer_t **buffer);

/**
 * Frees a buffer. Null does nothing.
 *
 * Ownership: takes the buffer.
 * Threads: any, not only the one that allocated it. Once the allocator is closed, it may call the
 * registrar.
 */
void mrcache_free(mrcache_buffer_t *buffer);

/**
 * The buffer's first byte, or null for a null buffer.
 *
 * Ownership: the bytes are the caller's until the buffer is freed.
 * Threads: any, and signal handlers.
 */
void *mrcache_buffer_addr(const mrcache_buffer_t *buffer);

/**
 * The handle of the buffer's chunk, for `mrcache_key` and the like, or null for a null buffer.
 * Its key exposes the whole chunk: the other buffers in it, also later ones, and nothing else.
 *
 * Ownership: the buffer's, and valid until that is freed. Never release it.
 * Threads: any, and signal handlers.
 */
const mrcache_handle_t *mrcache_buffer_handle(const mrcache_buffer_t *buffer);

/**
 * Tells every cache and subscriber that a range is being freed. Call it before the address can
 * be reused. It is how the `manual` monitor learns, and works beside any other.
 *
 * Ownership: nothing is kept.
 * Threads: any, also inside an allocator or a signal handler.
 */
void mrcache_report(const void *addr, size_t len);

/**
 * Gives a range that is being freed, or has just been, back to its driver: every cache retires its
 * entries there, and deregisters those that no handle holds before this returns. A registration
 * keeps freed GPU memory in use, so an allocator calls this from its free hook. An out-of-memory
 * hook passes (NULL, 0), which asks the GPU drivers about each cached allocation.
 * It goes on after a failure, and returns the first.
 *
 * Ownership: handles stay valid.
 * Threads: any, but inside `malloc` or a signal handler use `mrcache_report`. Each cache's
 * background thread does the work, and one that is stuck for a second gives MRCACHE_ERR_STILL_HELD.
 * A cache with `background=off` has its registrar called on this thread.
 */
int mrcache_reclaim_freed(const void *addr, size_t len);

/**
 * Calls `callback` soon after each event that overlaps the range; (NULL, SIZE_MAX) is everything.
 * One change may give several events, and a call that fails may give one too. Subscribing starts
 * no monitor: opening a cache does. On failure `*subscription` is null.
 *
 * Ownership: `context` must last until `mrcache_unsubscribe` returns.
 * Threads: any. Callbacks run one at a time on a thread of the library, and may do anything.
 * The first may come before this call has returned or has set `*subscription`.
 * A fork waits up to two seconds for a running callback, so that the child inherits no lock from it.
 * A forked child has no such thread until it calls this or `mrcache_wait_for_delivery`.
 */
int mrcache_subscribe(const void *addr,
                      size_t len,
                      mrcache_event_fn callback,
                      void *context,
                      mrcache_subscription_t **subscription);

/**
 * Ends a subscription. After that its callback is not running and will not run; called from
 * inside the callback, it will not run again. Null does nothing.
 *
 * Ownership: takes the subscription.
 * Threads: any. It waits for the callback, so hold no lock that the callback takes.
 */
void mrcache_unsubscribe(mrcache_subscription_t *subscription);

/**
 * Waits until the subscribers have heard every event published so far.
 *
 * Threads: any. Hold no lock that a callback takes. Inside a callback it returns at once.
 */
int mrcache_wait_for_delivery(void);

/**
 * Sends the messages up to an MRCACHE_LOG_ `level` to `callback`, in place of any earlier one.
 * With a null callback, as at the start, nothing is logged: the library itself never prints.
 * That call needs no memory. A message for which there is none is lost.
 *
 * Ownership: `context` must last until the next call returns; the old callback has then finished.
 * Threads: any. The callback runs on any thread, several at once, and never inside a memory hook.
 * Hold no lock here that it takes. It may call the library, and is not told what those calls log;
 * only this function then gives MRCACHE_ERR_BAD_ARGUMENT. A subscriber that calls this waits two
 * seconds at most for the old callback, and then gets MRCACHE_ERR_STILL_HELD.
 */
int mrcache_set_log(uint32_t level, mrcache_log_fn callback, void *context);

/**
 * As `mrcache_open`, for a cache that registers with `pd`. On its handles `mrcache_key` returns
 * the `struct ibv_mr *`, which has the lkey and the rkey. Regions take virtual addresses.
 *
 * Ownership: `pd` stays the caller's, to be freed once the cache is closed and its last handle
 * released. It must come from the shared libibverbs.so.1, and from this process, not its parent.
 * Threads: as `mrcache_open`.
 */
int mrcache_verbs_open(struct ibv_pd *pd, const char *options, mrcache_t **cache);

/**
 * As `mrcache_verbs_open`, with several domains, relaxed ordering or a notice of retirements.
 * `mrcache_key` returns the region in the first domain.
 *
 * Ownership: the struct and the array are copied. The domains and `context` must last until the
 * cache is closed and its last handle released.
 * Threads: as `mrcache_open`.
 */
int mrcache_verbs_open_with(const mrcache_verbs_t *verbs, const char *options, mrcache_t **cache);

/**
 * Reads a handle's keys in the domain at index `domain`, which is 0 for `mrcache_verbs_open`.
 * Either of `lkey` and `rkey` may be null. On failure neither is written.
 *
 * Ownership: the keys work at least until the handle is released.
 * Threads: any.
 */
int mrcache_verbs_keys(const mrcache_handle_t *handle,
                       uint32_t domain,
                       uint32_t *lkey,
                       uint32_t *rkey);

/**
 * Gets a handle's region in the domain at index `domain`. On failure `*mr` is null.
 *
 * Ownership: the cache's, and valid until the handle is released. Never deregister it.
 * Threads: any.
 */
int mrcache_verbs_mr(const mrcache_handle_t *handle, uint32_t domain, struct ibv_mr **mr);

/**
 * For the failure that `mrcache_last_error` describes: the lowest rank on which a collective call
 * failed, or the target of a lookup, or else -1.
 *
 * Threads: each has its own.
 */
int mrcache_window_last_rank(void);

/**
 * Collective: a fixed window over `len` bytes of the caller's at `addr`, registered to the byte.
 * The length may differ from rank to rank, and where it is 0 the address is ignored.
 *
 * It succeeds on all ranks, or fails on all with the same code and text, with `*window` null and
 * nothing left pinned. Any bad argument on any rank gives MRCACHE_ERR_BAD_ARGUMENT on all, except
 * a bad `group`, with which this rank cannot tell the others.
 *
 * Ownership: `transport` is copied, and its `context` must last as long as the window. The cache
 * may be closed first. Pass the window to `mrcache_window_free` or `mrcache_window_drop`.
 * Threads: any that may call the group. All ranks make their collective calls in the same order.
 */
int mrcache_window_create(mrcache_t *cache,
                          const mrcache_group_t *group,
                          const mrcache_transport_t *transport,
                          void *addr,
                          size_t len,
                          uint32_t access,
                          mrcache_window_t **window);

/**
 * Collective: as `mrcache_window_create`, over new, zeroed, page-aligned memory.
 *
 * Ownership and threads: as `mrcache_window_create`. The memory goes with the window.
 */
int mrcache_window_allocate(mrcache_t *cache,
                            const mrcache_group_t *group,
                            const mrcache_transport_t *transport,
                            size_t len,
                            uint32_t access,
                            mrcache_window_t **window);

/**
 * Collective: a dynamic window with no regions yet. It fails as `mrcache_window_create` does.
 *
 * Ownership and threads: as `mrcache_window_create`.
 */
int mrcache_window_create_dynamic(mrcache_t *cache,
                                  const mrcache_group_t *group,
                                  const mrcache_transport_t *transport,
                                  mrcache_window_t **window);

/**
 * Collective: waits for every rank, deregisters, and agrees on how that went. Complete your own
 * transfers first.
 *
 * Ownership: takes `*window` and sets it to null, also if it then fails. If it fails before that,
 * as on all ranks after a bad argument on any, `*window` is unchanged and stays the caller's.
 * Threads: any that may call the group, once no other call on this window is running.
 */
int mrcache_window_free(mrcache_window_t **window, const mrcache_group_t *group);

/**
 * Releases this rank's part of a window at once, and tells nobody. In a forked child it leaves the
 * parent's registrations and memory alone. Null does nothing.
 *
 * Ownership: takes the window.
 * Threads: any, once no other call on this window is running.
 */
void mrcache_window_drop(mrcache_window_t *window);

/**
 * Collective, for the caller's own steps: succeeds if `failure` is null on every rank. Otherwise
 * all get MRCACHE_ERR_WINDOW_RANK_FAILED, with the text of the lowest rank that gave one.
 *
 * Ownership: nothing is kept.
 * Threads: any that may call the group.
 */
int mrcache_window_agree(const mrcache_group_t *group, const char *failure);

/**
 * Gives the remote address and key of `len` bytes on `rank`. In a fixed window `place` is an
 * offset. In a dynamic one it is an address on that rank, the bytes must lie in one attached
 * region, and the rank's table is read one-sidedly. On failure both results are 0.
 *
 * Ownership: the key is valid until its region is detached or its window freed.
 * Threads: any.
 */
int mrcache_window_resolve(const mrcache_window_t *window,
                           int rank,
                           uint64_t place,
                           uint64_t len,
                           uint64_t *addr,
                           uint64_t *key);

/**
 * Lets the peers of a dynamic window resolve `len` bytes at `addr`, which overlap no attached
 * region. With `flags` 0 the key comes from the cache: it may reach more than the region, and
 * outlast the detach. With MRCACHE_ACQUIRE_UNCACHED it is exact, and the detach revokes it.
 *
 * Ownership: the memory stays the caller's. The window holds its registration.
 * Threads: any.
 */
int mrcache_window_attach(mrcache_window_t *window,
                          void *addr,
                          size_t len,
                          uint32_t access,
                          uint32_t flags);

/**
 * Withdraws the region that starts at `addr`, even if its deregistration then fails. No lookup
 * that begins afterwards finds it. Peers must have finished with what they resolved earlier.
 *
 * Ownership: the memory stays the caller's.
 * Threads: any.
 */
int mrcache_window_detach(mrcache_window_t *window, const void *addr);

/**
 * Gives the address of this rank's memory in a fixed window, or null if it has none.
 *
 * Ownership: allocated memory stays the window's.
 * Threads: any.
 */
int mrcache_window_base(const mrcache_window_t *window, void **base);

/**
 * Gives the number of bytes that `rank` has in a fixed window.
 *
 * Ownership: nothing is kept.
 * Threads: any.
 */
int mrcache_window_len(const mrcache_window_t *window, int rank, uint64_t *len);

/**
 * Gives a handle on this rank's memory in a fixed window, for its local key; null if it has none.
 *
 * Ownership: release the handle once. Until then the registration lasts, even past the window.
 * Threads: any.
 */
int mrcache_window_handle(const mrcache_window_t *window, mrcache_handle_t **handle);

/**
 * Writes a line for each other library that diverts libc's memory functions right now, or an
 * empty string. A line starts with "UCX", "libfabric", "Open MPI", "another mrcache" or "unknown",
 * goes on with the library's path and the functions that it holds, and ends with a newline.
 *
 * Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
 * Threads: any.
 */
int mrcache_patchers(char *buffer, size_t size);

/**
 * Reports every change that `memhooks` hears to UCX's registration caches, from now on. Call it
 * before UCX makes a context. It loads libucs.so.0 unless the process has it.
 *
 * UCX's locks are then taken inside `munmap` and `free`, as under its own hooks. That is outside
 * the promise that no monitor takes part in a lock cycle.
 *
 * Ownership: the feed lasts as long as the process. A further call checks the hooks again.
 * Threads: any.
 */
int mrcache_feed_ucx(void);

/**
 * Makes our monitors the monitor of libfabric's registration caches. Call it before the first
 * domain is opened. It loads libfabric.so.1 unless the process has it.
 *
 * `options` is as for `mrcache_open`, but its limits do not matter. libfabric's locks are then
 * taken on a thread of ours, which is outside the promise that no monitor takes part in a lock
 * cycle. The TID cache of the `opx` provider can go stale when fed: set FI_OPX_TID_DISABLE=1.
 *
 * Ownership: the feed lasts as long as the process. After a success a further call does nothing.
 * Threads: any, while no other is opening a domain or changing the environment.
 */
int mrcache_feed_libfabric(const char *options);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/*
 * With GCC or Clang, mrcache_key and mrcache_release are also macros that do the usual case in
 * place. Define MRCACHE_NO_INLINE to call the library always. A build with ThreadSanitizer does so
 * too, because the library tells the sanitizer about these calls.
 *
 * The rest is not for use. A handle with its two low bits clear points to the address of two
 * words: a state, and the key. One whose low bits are 01 is that address plus one. A library with
 * another layout would set both bits in every handle, so these functions would work with it too.
 */
#if defined(__SANITIZE_THREAD__)
#define MRCACHE_SANITIZED_
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define MRCACHE_SANITIZED_
#endif
#endif

#if defined(__GNUC__) && !defined(MRCACHE_NO_INLINE) && !defined(MRCACHE_SANITIZED_)

#ifdef __cplusplus
#define MRCACHE_CAST_(type, value) reinterpret_cast<type>(value)
#else
#define MRCACHE_CAST_(type, value) ((type)(value))
#endif

static __inline__ void *mrcache_key_(const mrcache_handle_t *handle)
{
    uintptr_t slot = MRCACHE_CAST_(uintptr_t, handle), entry;
    if (__builtin_expect(slot == 0 || (slot & 3) != 0, 0))
        return (slot & 3) == 1 ? *MRCACHE_CAST_(void **, slot + 7) : mrcache_key(handle);
    entry = __atomic_load_n(MRCACHE_CAST_(uintptr_t *, slot), __ATOMIC_RELAXED);
    return *MRCACHE_CAST_(void **, entry + 8);
}

static __inline__ void mrcache_release_(mrcache_handle_t *handle)
{
    uintptr_t slot = MRCACHE_CAST_(uintptr_t, handle), entry;
    if (__builtin_expect(slot != 0 && (slot & 3) == 0, 1)) {
        uint64_t state;
        entry = __atomic_load_n(MRCACHE_CAST_(uintptr_t *, slot), __ATOMIC_RELAXED);
        __atomic_store_n(MRCACHE_CAST_(uintptr_t *, slot), 0, __ATOMIC_RELEASE);
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
        state = __atomic_load_n(MRCACHE_CAST_(uint64_t *, entry), __ATOMIC_ACQUIRE);
        if (__builtin_expect((state & 0xf0) == 0, 1))
            return;
        handle = MRCACHE_CAST_(mrcache_handle_t *, entry | 2);
    }
    mrcache_release(handle);
}

#define mrcache_key(handle) mrcache_key_(handle)
#define mrcache_release(handle) mrcache_release_(handle)

#endif

#endif  /* MRCACHE_H */
