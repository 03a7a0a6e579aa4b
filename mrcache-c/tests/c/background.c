/* Requests that are served on the cache's own threads. */
#define _GNU_SOURCE
#include "ledger.h"
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

enum { LEN = 1 << 16, WRITE = MRCACHE_ACCESS_LOCAL_WRITE };

static ledger_t ledger;
static sem_t may_register, has_ended;

static int gated_reg(void *context, const mrcache_request_t *request, void **key) {
    sem_wait(&may_register);
    return ledger_reg(context, request, key);
}

static mrcache_t *open_gated(void) {
    mrcache_registrar_t registrar = ledger_registrar(&ledger);
    mrcache_t *cache;
    registrar.reg = gated_reg;
    CHECK(!sem_init(&may_register, 0, 0) && !sem_init(&has_ended, 0, 0));
    OK(mrcache_open(&registrar, NULL, &cache));
    return cache;
}

static int poll_to_the_end(mrcache_acquiring_t *acquiring, mrcache_handle_t **handle) {
    int code;
    while (!(code = mrcache_acquiring_poll(acquiring, handle)) && !*handle) usleep(100);
    mrcache_acquiring_free(acquiring);
    return code;
}

static void polling_gives_null_and_then_the_handle_or_the_error(void) {
    mrcache_t *cache = open_gated();
    mrcache_acquiring_t *acquiring;
    mrcache_handle_t *handle;
    OK(mrcache_acquire_in_background(cache, map_at(NULL, LEN), LEN, WRITE, NULL, &acquiring));
    OK(mrcache_acquiring_poll(acquiring, &handle));
    CHECK(!handle);
    sem_post(&may_register);
    OK(poll_to_the_end(acquiring, &handle));
    CHECK_EQ(mrcache_key(handle), 1);
    mrcache_release(handle);

    ledger.reg_status = -EPERM;
    sem_post(&may_register);
    OK(mrcache_acquire_in_background(cache, map_at(NULL, LEN), LEN, WRITE, NULL, &acquiring));
    REFUSED(poll_to_the_end(acquiring, &handle), MRCACHE_ERR_REGISTRAR_FAILED, "not permitted");
    REFUSED(mrcache_acquire_in_background(cache, &ledger, 0, WRITE, NULL, &acquiring), MRCACHE_ERR_ZERO_LENGTH, "zero");
    CHECK(!acquiring);
    mrcache_close(cache);
    CHECK_EQ(ledger.destroys, 1);
}

typedef struct {
    int calls, code, error;
    intptr_t key;
    pthread_t thread;
} outcome_t;

static void done(void *context, int code, mrcache_handle_t *handle) {
    outcome_t *outcome = context;
    *outcome = (outcome_t){outcome->calls + 1, code, mrcache_last_errno(), (intptr_t)mrcache_key(handle), pthread_self()};
    mrcache_release(handle);
    sem_post(&has_ended);
}

static void the_callback_runs_once_with_the_handle_or_the_error(void) {
    mrcache_t *cache = open_gated();
    char *buffer = map_at(NULL, LEN);
    outcome_t miss = {0}, hit = {0}, failure = {0};
    OK(mrcache_acquire_then(cache, buffer, LEN, WRITE, NULL, done, &miss));
    CHECK_EQ(miss.calls, 0);
    sem_post(&may_register);
    sem_wait(&has_ended);
    CHECK(miss.key == 1 && !pthread_equal(miss.thread, pthread_self()));

    OK(mrcache_acquire_then(cache, buffer, LEN, WRITE, NULL, done, &hit));
    CHECK(!sem_trywait(&has_ended) && hit.key == 1);

    ledger.reg_status = -EPERM;
    sem_post(&may_register);
    OK(mrcache_acquire_then(cache, map_at(NULL, LEN), LEN, WRITE, NULL, done, &failure));
    sem_wait(&has_ended);
    CHECK(failure.code == MRCACHE_ERR_REGISTRAR_FAILED && failure.error == EPERM && !failure.key);
    REFUSED(mrcache_acquire_then(cache, buffer, LEN, WRITE, NULL, NULL, NULL), MRCACHE_ERR_NULL_ARGUMENT, "done");
    mrcache_close(cache);
    CHECK(miss.calls == 1 && hit.calls == 1 && failure.calls == 1 && ledger.destroys == 1);
}

static void let_the_first_go_on(void *context, int code, mrcache_handle_t *handle) {
    done(context, code, handle);
    sem_post(&may_register);
}

static void closing_ends_every_request(void) {
    mrcache_t *cache = open_gated();
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    outcome_t begun = {0}, queued = {0};
    OK(mrcache_acquire_then(cache, map_at(NULL, LEN), LEN, WRITE, NULL, done, &begun));
    OK(mrcache_acquire_then(cache, map_at(NULL, LEN), LEN, WRITE, NULL, let_the_first_go_on, &queued));
    for (; !counters.misses; usleep(100)) OK(mrcache_counters(cache, &counters));
    mrcache_close(cache);
    CHECK(begun.key == 1 && queued.code == MRCACHE_ERR_CLOSED && ledger.destroys == 1);
}

CASES(CASE(polling_gives_null_and_then_the_handle_or_the_error),
      CASE(the_callback_runs_once_with_the_handle_or_the_error), CASE(closing_ends_every_request))
