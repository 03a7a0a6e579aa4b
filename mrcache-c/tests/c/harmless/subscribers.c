/* Subscribers that meet a fork, or the log callback. */
#include "scene.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int begun, ended;
static char subject;

static void slow_under_lock(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    begun++;
    pthread_mutex_lock(&lock);
    usleep(2000);
    pthread_mutex_unlock(&lock);
    ended++;
}

static void lock_is_free(void) { CHECK(!pthread_mutex_trylock(&lock)); }

static void a_child_inherits_no_lock_from_a_subscriber(void) {
    subscribed(&subject, 1, slow_under_lock);
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < 5; i++) mrcache_report(&subject, 1);
        EVENTUALLY(begun > 5 * round);
        in_child(lock_is_free);
    }
    EVENTUALLY(ended == 100);
}

static void do_nothing(void) {}

static void a_fork_goes_on_though_it_holds_what_a_subscriber_waits_for(void) {
    subscribed(&subject, 1, slow_under_lock);
    pthread_mutex_lock(&lock);
    mrcache_report(&subject, 1);
    EVENTUALLY(begun);
    /* Were each to wait its full second, the watchdog would strike. */
    for (int i = 0; i < 200; i++) in_child(do_nothing);
    pthread_mutex_unlock(&lock);
    EVENTUALLY(ended);
}

static void report_and_wait(void) {
    int before = ended;
    mrcache_report(&subject, 1);
    OK(mrcache_wait_for_delivery());
    CHECK_EQ(ended, before + 1);
}

/* Added first, the program's handlers run between the library's. */
static void a_fork_handler_may_wait_for_delivery(void) {
    CHECK(!pthread_atfork(report_and_wait, report_and_wait, NULL));
    subscribed(&subject, 1, slow_under_lock);
    for (int i = 0; i < 40; i++) in_child(lock_is_free);
}

static void forking_subscriber(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    pid_t child = fork();
    /* The child returns, and so ends with its only thread. */
    if (!child) return;
    CHECK_EQ(status_of(child), 0);
    ended++;
}

static void a_subscriber_may_fork(void) {
    subscribed(&subject, 1, forking_subscriber);
    report_and_wait(), report_and_wait();
}

static void waiting_log(void *context, uint32_t level, const char *message) {
    (void)context, (void)level, (void)message;
    if (!begun++) report_and_wait();
}

static void silencing_subscriber(void *context, void *addr, size_t len, uint32_t cause) {
    ignore_event(context, addr, len, cause);
    REFUSED(mrcache_set_log(0, NULL, NULL), MRCACHE_ERR_STILL_HELD, "still running");
    ended++;
}

static void a_subscriber_and_the_log_callback_do_not_wait_for_each_other_for_ever(void) {
    subscribed(&subject, 1, silencing_subscriber);
    OK(mrcache_set_log(MRCACHE_LOG_DEBUG, waiting_log, NULL));
    cached_pages(opened((mrcache_registrar_t){0}, NULL), 1);
    CHECK(begun == 1 && ended == 1);
}

CASES(CASE(a_child_inherits_no_lock_from_a_subscriber),
      CASE(a_fork_goes_on_though_it_holds_what_a_subscriber_waits_for),
      CASE(a_fork_handler_may_wait_for_delivery), CASE(a_subscriber_may_fork),
      CASE(a_subscriber_and_the_log_callback_do_not_wait_for_each_other_for_ever))
