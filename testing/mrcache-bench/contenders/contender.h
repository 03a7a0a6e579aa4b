/*
 * The benchmark's loops, which are the same for every cache. A contender defines `contender_open`,
 * and the three functions below through which the loops use it. Its registrar only counts.
 */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

/* Returns 0 on success. `options` are mrcache's. A `max_entries` of 0 leaves the default limits. */
int contender_open(const char *options, size_t max_entries);

/* Returns a handle, or NULL. */
static inline void *acquire(uintptr_t addr, size_t len, int writes);
/* Every key is 1, unless there is a tally. */
static inline size_t key_of(void *handle);
static inline void release(void *handle);

static _Alignas(128) struct {
    size_t registrations;
    int is_on;
    unsigned delay;
    atomic_size_t made, bytes, peak;
    char rest_of_the_line[128];
} tally;

/* For the registrar. Returns the key, which `count_deregistration` is to be given. */
static inline size_t count_registration(size_t len)
{
    if (!tally.is_on) return tally.registrations++, 1;
    if (tally.delay) usleep(tally.delay);
    size_t bytes = (tally.bytes += len), peak = tally.peak;
    while (bytes > peak && !atomic_compare_exchange_weak(&tally.peak, &peak, bytes)) {}
    tally.made++;
    return len;
}

static inline void count_deregistration(size_t key)
{
    if (tally.is_on) tally.bytes -= key;
}

/* From now on the registrar adds up bytes, works on any thread, and takes `delay` microseconds. */
void contender_tally(unsigned delay)
{
    tally.is_on = 1, tally.delay = delay;
}

size_t contender_registrations(void)
{
    return tally.registrations + tally.made;
}

size_t contender_peak_bytes(void)
{
    return tally.peak;
}

void *contender_acquire(uintptr_t addr, size_t len, int writes)
{
    return acquire(addr, len, writes);
}

void contender_release(void *handle)
{
    release(handle);
}

/* Acquires, reads the key of, and releases `len` bytes at each address. Returns the sum of the keys. */
size_t contender_use(const uintptr_t *addresses, size_t count, size_t len)
{
    size_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        void *handle = acquire(addresses[i], len, 1);
        if (!handle) break;
        sum += key_of(handle);
        release(handle);
    }
    return sum;
}

typedef struct {
    uintptr_t addr;
    uint32_t len;
    /* Which of the requests in flight completes before this one is posted. */
    uint32_t place;
} request_t;

/* Releases the handle in each request's place, and puts its own there. Every place has a handle,
 * before and after. Returns the sum of the keys. */
size_t contender_fly(const request_t *requests, size_t count, void **places)
{
    size_t sum = 0;
    for (const request_t *request = requests; request < requests + count; request++) {
        release(places[request->place]);
        void *handle = places[request->place] = acquire(request->addr, request->len, 1);
        if (!handle) break;
        sum += key_of(handle);
    }
    return sum;
}

/* The handles on their way from the thread that posts to the one that sees the completions. Each
 * side says how far it is once in a batch, as with a completion queue that is polled. */
enum { QUEUE = 1024, BATCH = 32 };
static _Alignas(128) void *queue[QUEUE];
static struct {
    _Alignas(128) atomic_size_t count;
} posted, completed;

/* Acquires each request, and passes its handle on. `count` is a multiple of BATCH. */
size_t contender_post(const request_t *requests, size_t count)
{
    size_t sum = 0, first = posted.count;
    for (size_t at = first; at < first + count; at += BATCH) {
        while (at + BATCH - atomic_load_explicit(&completed.count, memory_order_acquire) > QUEUE) {}
        for (size_t i = at; i < at + BATCH; i++) {
            void *handle = queue[i % QUEUE] = acquire(requests[i - first].addr, requests[i - first].len, 1);
            sum += handle ? key_of(handle) : 0;
        }
        atomic_store_explicit(&posted.count, at + BATCH, memory_order_release);
    }
    return sum;
}

/* Releases the next `count` handles that another thread posts. */
void contender_complete(size_t count)
{
    for (size_t at = completed.count, end = at + count; at < end; at += BATCH) {
        while (atomic_load_explicit(&posted.count, memory_order_acquire) == at) {}
        for (size_t i = at; i < at + BATCH; i++)
            if (queue[i % QUEUE]) release(queue[i % QUEUE]);
        atomic_store_explicit(&completed.count, at + BATCH, memory_order_release);
    }
}
