/* Every callback makes every call, on whichever thread a backlog of entries brings it. */
#include "scene.h"

enum { ENTRIES = 200, DEEPEST = 4 };
typedef enum { REG, DEREG, RETIRED, DESTROY, SUBSCRIBER, LOG } callback_t;

static mrcache_t *cache;
static char *entries, *spare;
static atomic_long regs, deregs, pinned_entries, destroys, calls, next_spare;

/* The callback under test, and what it calls. That is null while a scene is set up. */
static callback_t tested;
static void (*_Atomic action)(void);
static const char *action_name, *trigger_name, *options;
static __thread int depth;

static void call_back(callback_t callback) {
    void (*act)(void) = action;
    if (callback != tested || !act) return;
    if (++depth > DEEPEST) FAIL("%s after %s nests too deep", action_name, trigger_name);
    calls++;
    act();
    depth--;
}

/* Only the backlog's entries call back, or a callback that registers would feed itself for ever. */
static int is_entry(void *addr) { return (size_t)((char *)addr - entries) < ENTRIES * PAGE; }

static int reg(void *context, const mrcache_request_t *request, void **key) {
    if (is_entry(request->addr)) call_back(REG);
    regs++;
    pinned_entries += is_entry(request->addr);
    return plain_reg(context, request, key);
}

static int dereg(void *context, void *key) {
    if (is_entry(key)) call_back(DEREG);
    deregs++;
    pinned_entries -= is_entry(key);
    return plain_dereg(context, key);
}

static void retired(void *context, void *key, const mrcache_request_t *request) {
    (void)context, (void)request;
    if (is_entry(key)) call_back(RETIRED);
}

static void destroy(void *context) {
    (void)context;
    call_back(DESTROY);
    destroys++;
}

static void subscriber(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    call_back(SUBSCRIBER);
}

static void log_message(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message;
    if (calls < ENTRIES) call_back(LOG);
}

static char *spare_page(void) { return spare + next_spare++ % ENTRIES * PAGE; }

static void hit(void) { CHECK_EQ(key_of(cache, spare, PAGE), spare); }
static void miss(void) { key_of(cache, spare_page(), PAGE); }
static void flush(void) { OK(mrcache_flush(cache)); }
static void reclaim(void) { OK(mrcache_reclaim(cache)); }
static void miss_and_flush(void) { miss(), flush(); }

static void invalidate(void) {
    miss();
    OK(mrcache_invalidate(cache, spare, ENTRIES * PAGE));
}

static void unmap(void) { miss(), map_at(spare, ENTRIES * PAGE); }

static void reclaim_freed(void) {
    miss();
    OK(mrcache_reclaim_freed(spare, ENTRIES * PAGE));
}

static void wait_for_delivery(void) {
    mrcache_report(spare, 1);
    OK(mrcache_wait_for_delivery());
}

static void use_uncached(void) {
    mrcache_handle_t *handle, *clone;
    OK(mrcache_acquire_with(cache, spare, 8, 0, MRCACHE_ACQUIRE_UNCACHED, 0, &handle));
    OK(mrcache_clone(handle, &clone));
    mrcache_release(handle);
    OK(mrcache_revoke(clone));
}

static void find(void) {
    mrcache_handle_t *handle;
    hit();
    OK(mrcache_find(cache, spare, PAGE, MRCACHE_ACCESS_LOCAL_WRITE, NULL, &handle));
    mrcache_release(mrcache_canonical(handle));
}

static void evict(void) {
    int has_evicted;
    OK(mrcache_evict(cache, &has_evicted));
}

static void describe(void) {
    char text[512];
    mrcache_counters_t counters = {.struct_size = sizeof counters};
    OK(mrcache_counters(cache, &counters));
    OK(mrcache_options(cache, text, sizeof text));
    OK(mrcache_monitors(cache, text, sizeof text));
}

static void subscribe(void) {
    mrcache_subscription_t *subscription = subscribed(spare, 1, ignore_event);
    mrcache_report(spare, 1);
    mrcache_unsubscribe(subscription);
}

static void set_log(void) {
    if (tested == LOG) REFUSED(mrcache_set_log(0, NULL, NULL), MRCACHE_ERR_BAD_ARGUMENT, "inside");
    else OK(mrcache_set_log(MRCACHE_LOG_DEBUG, log_message, NULL));
}

/* The slow calls are made for the first few entries. */
static int is_early(void) { return calls <= 3; }

static void use_another_cache(void) {
    char text[512];
    if (!is_early()) return;
    mrcache_t *other = opened((mrcache_registrar_t){0}, NULL);
    key_of(other, spare, PAGE);
    mrcache_close(other);
    OK(mrcache_patchers(text, sizeof text));
}

static void do_nothing(void) {}
static void fork_a_child(void) { if (is_early()) in_child(do_nothing); }

/* The first few do not need the cache, which has gone by the time of `destroy`. */
enum { WITHOUT_CACHE = 5 };
static const case_t ACTIONS[] = {
    CASE(wait_for_delivery), CASE(subscribe), CASE(set_log), CASE(use_another_cache),
    CASE(fork_a_child), CASE(hit), CASE(miss), CASE(use_uncached), CASE(flush), CASE(reclaim),
    CASE(miss_and_flush), CASE(invalidate), CASE(unmap), CASE(reclaim_freed), CASE(find),
    CASE(evict), CASE(describe)};

static void use_entries(void) {
    for (size_t i = 0; i < ENTRIES; i++) key_of(cache, entries + i * PAGE, PAGE);
}

/* Each way in which a backlog comes to the registrar. Closing follows them all. */
static void by_closing(void) {}
static void by_flushing(void) { flush(); }
static void by_missing(void) { map_at(entries, ENTRIES * PAGE), use_entries(); }

static void by_unmapping(void) {
    map_at(entries, ENTRIES * PAGE);
    if (!*options) EVENTUALLY(!pinned_entries);
}

static const case_t TRIGGERS[] = {CASE(by_closing), CASE(by_flushing), CASE(by_missing),
                                  CASE(by_unmapping)};

static void play(case_t call, case_t trigger) {
    mrcache_registrar_t registrar = {.reg = reg, .dereg = dereg};
    registrar.destroy = destroy, registrar.retired = retired;
    action_name = call.name, trigger_name = trigger.name;
    calls = destroys = 0;
    cache = opened(registrar, options);
    mrcache_subscription_t *subscription = subscribed(entries, ENTRIES * PAGE, subscriber);
    if (tested == REG || tested == LOG) action = call.run;
    use_entries();
    action = call.run;
    trigger.run();
    if (tested == SUBSCRIBER) mrcache_report(entries, 1);
    OK(mrcache_wait_for_delivery());
    mrcache_unsubscribe(subscription);
    mrcache_close(cache);
    action = NULL;
    if (!calls || destroys != 1 || regs != deregs)
        FAIL("%s after %s with `%s`: %ld calls, %ld destroyed, %ld pins left", action_name,
             trigger_name, options, calls, destroys, regs - deregs);
}

static void play_all(callback_t callback) {
    static const char *const OPTIONS[] = {"", "background=off", "max_entries=16,fork=unpin"};
    tested = callback;
    entries = map_at(NULL, ENTRIES * PAGE), spare = map_at(NULL, ENTRIES * PAGE);
    if (callback == LOG) OK(mrcache_set_log(MRCACHE_LOG_DEBUG, log_message, NULL));
    for (size_t o = 0; o < COUNT(OPTIONS); o++)
        for (size_t a = 0; a < (callback == DESTROY ? WITHOUT_CACHE : COUNT(ACTIONS)); a++)
            for (size_t t = 0; t < COUNT(TRIGGERS); t++)
                options = OPTIONS[o], play(ACTIONS[a], TRIGGERS[t]);
}

static void from_reg(void) { play_all(REG); }
static void from_dereg(void) { play_all(DEREG); }
static void from_retired(void) { play_all(RETIRED); }
static void from_destroy(void) { play_all(DESTROY); }
static void from_a_subscriber(void) { play_all(SUBSCRIBER); }
static void from_the_log(void) { play_all(LOG); }

CASES(CASE(from_reg), CASE(from_dereg), CASE(from_retired), CASE(from_destroy),
      CASE(from_a_subscriber), CASE(from_the_log))
