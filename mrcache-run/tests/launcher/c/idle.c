/* Uses no peer. It prints what a launcher could have changed about it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static int print_name(struct dl_phdr_info *object, size_t size, void *context) {
    (void)size, (void)context;
    if (!strstr(object->dlpi_name, "libmrcache-shim.so")) puts(object->dlpi_name);
    return 0;
}

static void print_lines(const char *path, const char *first, const char *second) {
    char line[512];
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file)) {
        if (strstr(line, first) || strstr(line, second)) fputs(line, stdout);
    }
}

int main(void) {
    dl_iterate_phdr(print_name, NULL);
    print_lines("/proc/self/status", "Threads:", "SigIgn:");
    print_lines("/proc/self/status", "SigBlk:", "SigCgt:");
    /* A patch would be a page of code that is no longer its file's. */
    char line[512], rights[8] = "";
    unsigned long kib, patched = 0;
    FILE *mappings = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, mappings)) {
        sscanf(line, "%*x-%*x %4s", rights);
        if (sscanf(line, "Anonymous: %lu", &kib) == 1 && rights[2] == 'x') patched += kib;
    }
    printf("patched: %lu KiB\n", patched);
    printf("libfabric is found: %d\n", dlsym(RTLD_DEFAULT, "fi_fabric") != NULL);
    return 0;
}
