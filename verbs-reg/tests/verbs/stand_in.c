/* A libibverbs with two devices that pins nothing, logs its calls and fails on demand. It can also
 * run out of registrations or of a GPU's BAR1, and lack rights, as real providers do.
 * With -DOLD it lacks the calls that came after rdma-core 27. */

#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_get_device_list

static struct ibv_device devices[] = {{.name = "nic0"}, {.name = "nic1", .transport_type = IBV_TRANSPORT_IWARP}};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char calls[8192];
static struct {
    char prefix[64];
    int error, times;
} faults[4];
static size_t fault_count;

/* The next `times` calls whose log line starts with `prefix` fail. */
void stand_in_fail(const char *prefix, int error, int times) {
    if (fault_count == sizeof faults / sizeof *faults) abort();
    snprintf(faults[fault_count].prefix, sizeof faults->prefix, "%s", prefix);
    faults[fault_count].error = error;
    faults[fault_count++].times = times;
}

/* Registrations of addresses from `from` on fail with `error` while there are `most` of them. */
static struct {
    uint64_t from;
    int most, error, live;
} capacity;
static unsigned lacking_rights;

void stand_in_limit(uint64_t from, int most, int error) {
    capacity.from = from, capacity.most = most, capacity.error = error;
}

void stand_in_lack(unsigned rights) { lacking_rights = rights; }

/* From now on each call waits until `count` of them are under way. */
static pthread_barrier_t meeting;
static int is_meeting;

void stand_in_meet(unsigned count) { is_meeting = !pthread_barrier_init(&meeting, NULL, count); }

/* From now on each call takes this long, for the benchmark. */
static unsigned delay;

void stand_in_sleep(unsigned microseconds) { delay = microseconds; }

static pthread_t first_caller;
static int calls_from_other_threads;

int stand_in_calls_from_other_threads(void) { return calls_from_other_threads; }

/* Returns the error of a provider that has no room. */
static int occupy(uint64_t iova, int change) {
    if (iova < capacity.from || !capacity.error) return 0;
    pthread_mutex_lock(&lock);
    int error = capacity.live + change > capacity.most ? capacity.error : 0;
    if (!error) capacity.live += change;
    pthread_mutex_unlock(&lock);
    return error;
}

void stand_in_take_log(char *out, size_t size) {
    pthread_mutex_lock(&lock);
    snprintf(out, size, "%s", calls);
    calls[0] = '\0';
    pthread_mutex_unlock(&lock);
}

/* Logs a call, and returns the error that it is to fail with, which is also left in errno. */
__attribute__((format(printf, 1, 2))) static int called(const char *format, ...) {
    char line[256];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);

    if (delay) usleep(delay);
    if (is_meeting) pthread_barrier_wait(&meeting);
    int error = 0;
    pthread_mutex_lock(&lock);
    if (!first_caller) first_caller = pthread_self();
    calls_from_other_threads += !pthread_equal(first_caller, pthread_self());
    if (strlen(calls) + strlen(line) + 2 <= sizeof calls) strcat(strcat(calls, line), "\n");
    for (size_t i = 0; i < fault_count && !error; i++) {
        if (faults[i].times && !strncmp(line, faults[i].prefix, strlen(faults[i].prefix))) {
            faults[i].times--;
            error = faults[i].error;
        }
    }
    pthread_mutex_unlock(&lock);
    return errno = error;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[] = {&devices[0], &devices[1], NULL};
    *count = 2;
    return called("get_device_list") ? NULL : list;
}

void ibv_free_device_list(struct ibv_device **list) {
    (void)list;
    called("free_device_list");
}

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    if (called("open_device %s", device->name)) return NULL;
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = device;
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    called("close_device %s", context->device->name);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
    int is_first = context->device == devices;
    *attributes = (struct ibv_device_attr){.max_mr_size = is_first ? 1UL << 40 : 1UL << 32, .max_mr = is_first ? 50000 : 60000};
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    if (called("alloc_pd %s", context->device->name)) return NULL;
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    int error = called("dealloc_pd %s", pd->context->device->name);
    if (!error) free(pd);
    return error;
}

static struct ibv_mr *region(const char *call, struct ibv_pd *pd, uint64_t iova, size_t length,
                             unsigned access, const char *rest) {
    const unsigned known = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                           IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                           IBV_ACCESS_RELAXED_ORDERING;
#define FLAG(name) (access & IBV_ACCESS_##name ? " " #name : "")
    if (access & ~known) abort();
    if (called("%s %s %#zx+%#zx%s%s%s%s%s%s", call, pd->context->device->name, (size_t)iova, length,
               rest, FLAG(LOCAL_WRITE), FLAG(REMOTE_WRITE), FLAG(REMOTE_READ), FLAG(REMOTE_ATOMIC),
               FLAG(RELAXED_ORDERING)))
        return NULL;
    if ((errno = access & lacking_rights ? EOPNOTSUPP : occupy(iova, 1))) return NULL;
    struct ibv_mr *mr = calloc(1, sizeof *mr);
    uint32_t device = pd->context->device - devices;
    *mr = (struct ibv_mr){
        .context = pd->context, .addr = (void *)iova, .length = length,
        .lkey = 100 + device, .rkey = 200 + device};
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access) {
    return region("reg_mr", pd, (uintptr_t)addr, length, access, "");
}

#ifndef OLD
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access) {
    if (iova != (uintptr_t)addr) abort();
    return region("reg_mr_iova2", pd, iova, length, access, "");
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access) {
    /* The kernel's conditions. */
    if (fcntl(fd, F_GETFD) < 0 || (offset - iova) % 4096) abort();
    char rest[32];
    snprintf(rest, sizeof rest, " offset=%zu", (size_t)offset);
    return region("reg_dmabuf_mr", pd, iova, length, access, rest);
}

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }
#endif

int ibv_dontfork_range(void *base, size_t size) {
    (void)base, (void)size;
    return 0;
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    int error = called("dereg_mr %s", mr->context->device->name);
    if (error) return error;
    occupy((uintptr_t)mr->addr, -1);
    free(mr);
    return 0;
}
