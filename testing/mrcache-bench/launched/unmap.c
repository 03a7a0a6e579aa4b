/* Maps, touches and unmaps a page beside libfabric, which keeps as many other buffers as the argument says.
 *
 * No provider has a cache without a device. So with PROVIDER this file is a stand-in for a plug-in,
 * which takes a monitor as libfabric's do. Without the launcher it gets none, and nothing hooks libc. */
#include "timing.h"
#include <rdma/fabric.h>
#include <rdma/fi_ext.h>

void keep_buffers(int count);

#ifdef PROVIDER
static struct fid_mem_monitor *monitor;

/* No buffer changes. */
static void notify(struct fid_mem_monitor *from, const void *address, size_t length) {
    (void)from, (void)address, (void)length;
    abort();
}

int ofi_monitor_import(struct fid *offered) {
    static struct fi_ops_mem_notify operations = {sizeof operations, notify};
    monitor = (struct fid_mem_monitor *)offered;
    monitor->import_ops = &operations;
    return 0;
}

void keep_buffers(int count) {
    static char *chosen;
    fi_param_get(NULL, "mr_cache_monitor", &chosen);
    if (!monitor != !getenv("IS_LAUNCHED") || (monitor && monitor->export_ops->start(monitor) != 0)) abort();
    char *memory = map((size_t)(count + 1) * STRIDE);
    for (int index = 0; monitor && index < count; index++) {
        if (monitor->export_ops->subscribe(monitor, memory + index * STRIDE, BUFFER) != 0) abort();
    }
}
#else
enum { STEPS = 2000, PAGE = 4096 };

static void map_and_unmap(void) {
    for (int step = 0; step < STEPS; step++) {
        char *page = map(PAGE);
        *(volatile char *)page = 1;
        munmap(page, PAGE);
    }
}

int main(int count, char **words) {
    struct fi_info *providers;
    if (count != 2 || fi_getinfo(FI_VERSION(1, 13), NULL, NULL, 0, NULL, &providers) != 0) return 1;
    keep_buffers(atoi(words[1]));
    print_best(map_and_unmap, STEPS);
    return 0;
}
#endif
