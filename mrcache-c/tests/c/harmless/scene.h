/* What the programs in this folder share: children, threads and waiting. */
#ifndef SCENE_H
#define SCENE_H

#define _GNU_SOURCE
#include "ledger.h"
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Waits for something that another thread must bring about. */
#define EVENTUALLY(condition) \
    for (int tries_ = 0; !(condition); usleep(1000)) \
        if (++tries_ > 30000) FAIL("never true: %s", #condition)

static inline int status_of(pid_t child) {
    int status;
    CHECK_EQ(waitpid(child, &status, __WALL), child);
    return status;
}

/* Runs `body` in a forked child, which must end well. */
static inline void in_child(void (*body)(void)) {
    pid_t child = fork();
    if (!child) body(), _exit(0);
    CHECK_EQ(status_of(child), 0);
}

static inline pthread_t spawn(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, argument));
    return thread;
}

static inline void join(pthread_t thread) { CHECK(!pthread_join(thread, NULL)); }

/* Maps `count` pages, and has the cache keep each as an entry. */
static inline char *cached_pages(mrcache_t *cache, size_t count) {
    char *pages = map_at(NULL, count * PAGE);
    for (size_t i = 0; i < count; i++) key_of(cache, pages + i * PAGE, PAGE);
    return pages;
}

static inline void ignore_event(void *context, void *addr, size_t len, uint32_t cause) {
    (void)context, (void)addr, (void)len, (void)cause;
}

static inline mrcache_subscription_t *subscribed(void *addr, size_t len, mrcache_event_fn heard) {
    mrcache_subscription_t *subscription;
    OK(mrcache_subscribe(addr, len, heard, NULL, &subscription));
    return subscription;
}

static inline int plain_reg(void *context, const mrcache_request_t *request, void **key) {
    (void)context;
    *key = request->addr;
    return 0;
}

static inline int plain_dereg(void *context, void *key) {
    (void)context, (void)key;
    return 0;
}

/* Opens a cache. The registrar needs no size, and no `reg` or `dereg` of its own. */
static inline mrcache_t *opened(mrcache_registrar_t registrar, const char *options) {
    mrcache_t *cache;
    registrar.struct_size = sizeof registrar;
    if (!registrar.reg) registrar.reg = plain_reg;
    if (!registrar.dereg) registrar.dereg = plain_dereg;
    OK(mrcache_open(&registrar, options, &cache));
    return cache;
}

#endif
