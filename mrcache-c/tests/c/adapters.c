/* The two example adapters, on real pins. */
#define _GNU_SOURCE
#include "check.h"
#include "collective_cache.h"
#include "fabric_cache.h"
#include "ledger.h"
#include "pins.h"
#include <pthread.h>

enum { SIZE = 1 << 16, THREADS = 4 };

static pins_t *pins;
static atomic_int pinned, made, empty;
static void *_Atomic last_context;

static int pin(void *context, const mrcache_request_t *request, void **key) {
    int status = pins_reg(context, request, key);
    pinned += !status;
    made += !status;
    return status;
}

static int unpin(void *context, void *key) {
    pinned--;
    return pins_dereg(context, key);
}

/* The first byte that the kernel reads through a pin. */
static char through(void *key, const char *at) {
    char byte;
    CHECK(!pins_transfer(pins, key, at, 1, &byte));
    return byte;
}

static char *filled(void *at, char value) { return memset(map_at(at, SIZE), value, SIZE); }

static int add_region(fabric_cache_t *cache, fabric_entry_t *entry) {
    mrcache_request_t request = {.addr = entry->info.iov.iov_base, .len = entry->info.iov.iov_len};
    last_context = entry->info.context;
    empty += !request.len;
    return request.len ? pin(cache->domain, &request, &entry->data) : 0;
}

static void delete_region(fabric_cache_t *cache, fabric_entry_t *entry) {
    if (entry->info.iov.iov_len) CHECK(!unpin(cache->domain, entry->data));
    else empty--;
}

static fabric_cache_t fabric;

static void open_fabric(void) {
    CHECK((pins = pins_open()));
    fabric = (fabric_cache_t){pins, add_region, delete_region, PINS_SLOTS, NULL};
    OK(fabric_cache_init(&fabric));
}

static void a_provider_searches_finds_and_deletes(void) {
    open_fabric();
    char *buffer = filled(NULL, 1);
    fabric_info_t info = {{buffer, SIZE}, MRCACHE_ACCESS_LOCAL_WRITE, 0, &fabric};
    fabric_info_t part = {{buffer + 100, 100}, MRCACHE_ACCESS_LOCAL_READ, 0, NULL}, flagged = part;
    flagged.flags = 7;
    fabric_entry_t *entry, *again, *other;
    CHECK(!fabric_cache_find(&fabric, &info) && !made);
    OK(fabric_cache_search(&fabric, &info, &entry));
    OK(fabric_cache_search(&fabric, &part, &again));
    CHECK(again == entry && fabric_cache_find(&fabric, &part) == entry && last_context == &fabric);
    CHECK(!fabric_cache_find(&fabric, &flagged));
    OK(fabric_cache_search(&fabric, &flagged, &other));
    CHECK(other != entry && other->info.flags == 7 && !fabric_cache_flush(&fabric));
    fabric_cache_delete(other);
    CHECK(fabric_cache_flush(&fabric) && pinned == 1);

    /* The entry has three users when its pages are replaced. */
    filled(buffer, 2);
    CHECK(!fabric_cache_find(&fabric, &info));
    OK(fabric_cache_search(&fabric, &info, &other));
    CHECK_EQ(through(other->data, buffer), 2);
    for (int users = 3; users > 0; users--) {
        OK(mrcache_reclaim(fabric.entries));
        CHECK_EQ(through(entry->data, buffer), 1);
        fabric_cache_delete(entry);
    }
    OK(mrcache_reclaim(fabric.entries));
    CHECK_EQ(pinned, 1);
    fabric_cache_delete(other);
    fabric_cache_cleanup(&fabric);
    CHECK_EQ(pinned, 0);
}

static void a_providers_remote_key_has_just_its_buffer_even_if_that_is_empty(void) {
    open_fabric();
    char *buffer = filled(NULL, 1);
    const struct iovec parts[] = {{buffer, SIZE}, {buffer + 100, 100}, {buffer + 100, 50}, {buffer, 0}, {0}};
    for (int i = 0; i < 10; i++) {
        fabric_info_t info = {parts[i % 5], MRCACHE_ACCESS_REMOTE_WRITE, 0, NULL};
        fabric_entry_t *entry;
        OK(fabric_cache_search(&fabric, &info, &entry));
        CHECK(!memcmp(&entry->info.iov, &info.iov, sizeof info.iov) && empty == !info.iov.iov_len);
        fabric_cache_delete(entry);
    }
    CHECK(made == 3 && !empty);
    fabric_cache_cleanup(&fabric);
}

enum { BUFFERS = 2 * PINS_SLOTS, IN_FLIGHT = 100 };

static void *send_many(void *pool) {
    fabric_entry_t *in_flight[IN_FLIGHT] = {0};
    unsigned seed = (unsigned)pthread_self();
    for (int i = 0; i < 5000 + IN_FLIGHT; i++) {
        fabric_entry_t **place = &in_flight[i % IN_FLIGHT];
        if (*place) fabric_cache_delete(*place);
        if (i >= 5000) continue;
        char *buffer = (char *)pool + rand_r(&seed) % BUFFERS * sysconf(_SC_PAGESIZE);
        OK(fabric_cache_search(&fabric, &(fabric_info_t){{buffer, 64}, 0, 0, NULL}, place));
        CHECK((*place)->info.iov.iov_base == buffer);
    }
    return NULL;
}

static void threads_keep_requests_in_flight_on_more_buffers_than_the_device_takes(void) {
    open_fabric();
    char *pool = map_at(NULL, BUFFERS * sysconf(_SC_PAGESIZE));
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, send_many, pool));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    CHECK(made < THREADS * 5000 * 3 / 4);
    fabric_cache_cleanup(&fabric);
    CHECK_EQ(pinned, 0);
}

static collective_cache_t *open_collective(void) {
    collective_cache_t *cache;
    CHECK((pins = pins_open()));
    mrcache_registrar_t network = *pins_registrar(pins);
    network.reg = pin, network.dereg = unpin;
    OK(collective_open(&network, &cache));
    return cache;
}

static void a_region_is_shared_while_registered_and_gone_with_its_last_user(void) {
    collective_cache_t *cache = open_collective();
    char *buffer = filled(NULL, 1);
    collective_region_t *whole, *part, *anew;
    OK(collective_register(cache, buffer, SIZE, -1, 0, &whole));
    for (int i = 0; i < 100; i++) {
        OK(collective_register(cache, buffer + i, 100, -1, 0, &part));
        CHECK(part == whole);
    }
    for (int i = 0; i < 100; i++) collective_deregister(part);
    OK(collective_register(cache, buffer, 0, -1, 0, &part));
    CHECK(!collective_key(part));
    collective_deregister(part);
    CHECK(made == 1 && pinned == 1);
    collective_deregister(whole);
    CHECK_EQ(pinned, 0);

    OK(collective_register(cache, buffer, SIZE, -1, 0, &whole));
    OK(collective_register(cache, filled(buffer, 2), SIZE, -1, 0, &anew));
    CHECK(through(collective_key(whole), buffer) == 1 && through(collective_key(anew), buffer) == 2);
    collective_deregister(whole), collective_deregister(anew);
    collective_close(cache);
    CHECK_EQ(pinned, 0);
}

/* A file in memory stands for the dma-buf. No monitor hears of its mapping. */
static int mapped_file(char *at, char value) {
    int file = memfd_create("dma-buf", 0);
    CHECK(!ftruncate(file, SIZE));
    CHECK(mmap(at, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == at);
    return memset(at, value, SIZE), file;
}

static void a_region_of_a_dmabuf_is_shared_only_with_that_dmabuf(void) {
    setenv("MRCACHE_MONITORS", "manual", 1);
    collective_cache_t *cache = open_collective();
    char *buffer = map_at(NULL, SIZE);
    collective_region_t *first, *part, *second;
    int file = mapped_file(buffer, 1), copy = dup(file);
    OK(collective_register(cache, buffer, SIZE, file, 0, &first));
    close(file);
    OK(collective_register(cache, buffer + 4096, 4096, copy, 4096, &part));
    OK(collective_register(cache, buffer, SIZE, mapped_file(buffer, 2), 0, &second));
    CHECK(part == first && made == 2 && through(collective_key(second), buffer) == 2);
    collective_deregister(first), collective_deregister(part), collective_deregister(second);
    CHECK_EQ(pinned, 0);
    collective_close(cache);
}

CASES(CASE(a_provider_searches_finds_and_deletes),
      CASE(a_providers_remote_key_has_just_its_buffer_even_if_that_is_empty),
      CASE(threads_keep_requests_in_flight_on_more_buffers_than_the_device_takes),
      CASE(a_region_is_shared_while_registered_and_gone_with_its_last_user),
      CASE(a_region_of_a_dmabuf_is_shared_only_with_that_dmabuf))
