/*
 * Code comes, goes and changes under a cache with the default settings. The variables SMALL, LARGE,
 * SMALL_CALL and LARGE_CALL name builds of sized.c.
 */
#define _GNU_SOURCE
#include "check.h"
#include "own_call.c"
#include "probe.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, MiB = 1 << 20 };
typedef long discard_t(char *, size_t);

static char *map(size_t len) { return mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static void *load(const char *variable) {
    void *library = dlopen(getenv(variable), RTLD_NOW);
    CHECK(library);
    return library;
}

static void wait_until_cached(char *buffer) {
    while (!probe_is_cached(buffer)) usleep(1000);
}

static char *cached_buffer(void) {
    char *buffer = map(PROBE_LEN);
    CHECK(probe_is_cached(buffer));
    return buffer;
}

static void check_discards_are_heard(discard_t *function, char *buffer) {
    for (int round = 0; round < 3; round++) {
        CHECK_EQ(function(buffer, PROBE_LEN), 0);
        CHECK_EQ(buffer[0], 0);
        wait_until_cached(buffer);
    }
}

static long through_libc(char *buffer, size_t len) { return madvise(buffer, len, MADV_DONTNEED); }

static long number_after(const char *path, const char *label) {
    char text[4096] = "";
    int file = open(path, O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0 && !close(file));
    return atol(strstr(text, label) + strlen(label));
}

/* Visits each mapping of code, with its path if it has one, and returns how many mappings there are in all. */
static int for_each_code(void (*visit)(char *start, size_t len, long offset, const char *path)) {
    static char text[1 << 16];
    FILE *maps = fopen("/proc/self/maps", "r");
    text[fread(text, 1, sizeof text - 1, maps)] = 0;
    int count = fclose(maps);
    for (char *line = strtok(text, "\n"), *start, *end; line; line = strtok(NULL, "\n"), count++) {
        long offset;
        if (visit && sscanf(line, "%p-%p r-xp %lx", (void **)&start, (void **)&end, &offset) == 3 && !strchr(line, '['))
            visit(start, end - start, offset, strchr(line, '/'));
    }
    return count;
}

static sem_t is_inside;

static int stay_inside(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)object, (void)size, (void)unused;
    for (sem_post(&is_inside);;) pause();
    return 1;
}

static void *list_libraries(void *unused) { return dl_iterate_phdr(stay_inside, NULL), unused; }

static void no_request_waits_for_the_loaders_lock(void) {
    char *buffer = cached_buffer();
    load("SMALL"), load("SMALL_CALL"), load("LARGE");
    CHECK(!sem_init(&is_inside, 0, 0) && !pthread_create(&(pthread_t){0}, NULL, list_libraries, NULL));
    CHECK(!sem_wait(&is_inside));
    int status = -1;
    /* A pipe's pins do not last through a fork. */
    CHECK(!madvise(buffer, PROBE_LEN, MADV_DONTFORK));
    if (fork()) CHECK(wait(&status) > 0 && status == 0);
    else buffer = map(PROBE_LEN);
    wait_until_cached(buffer);
    CHECK(!probe_hits(map(PROBE_LEN)));
    /* This is how another patcher begins, so the next miss checks the hooks afresh. */
    CHECK(!mprotect((void *)((long)dlsym(RTLD_DEFAULT, "munmap") & -PAGE), PAGE, PROT_READ | PROT_EXEC));
    check_discards_are_heard(through_libc, buffer);
    _exit(0);
}

static void a_harmless_library_retires_nothing(void) {
    char *buffer = cached_buffer();
    CHECK(!dlclose(load("SMALL")) && !dlclose(load("SMALL_CALL")));
    CHECK(probe_hits(buffer));
    CHECK(!dlclose(load("LARGE")));
    /* An uncached request leaves no entry, so the first one that is not must hit the old one. */
    while (!probe_hits(buffer)) CHECK(probe_was_uncached() && !usleep(1000));
}

static void check_large_library(int is_late) {
    char *buffer = is_late ? cached_buffer() : map(PROBE_LEN);
    long before = number_after("/proc/thread-self/io", "rchar:");
    discard_t *function = (discard_t *)dlsym(load("LARGE_CALL"), "discard");
    do CHECK_EQ(function(buffer, PROBE_LEN), 0);
    while (!probe_is_cached(buffer) && !usleep(10000));
    CHECK(number_after("/proc/thread-self/io", "rchar:") - before < 32 * MiB);
    check_discards_are_heard(function, buffer);
    CHECK(!strcmp(probe_monitors(), "memhooks"));
}

static void the_opening_leaves_a_large_library_to_a_thread(void) { check_large_library(0); }
static void so_does_the_loader(void) { check_large_library(1); }

static void check_view(int is_late, int protection) {
    static char bytes[PAGE * 8];
    char *buffer = is_late ? cached_buffer() : map(PROBE_LEN);
    Dl_info loaded;
    CHECK(dladdr(dlsym(load("SMALL_CALL"), "discard"), &loaded));
    int file = open(getenv("SMALL_CALL"), O_RDONLY);
    size_t len = read(file, bytes, sizeof bytes);
    char *view = mmap(NULL, len, protection, MAP_PRIVATE, file, 0);
    check_discards_are_heard((discard_t *)(view + ((char *)loaded.dli_saddr - (char *)loaded.dli_fbase)), buffer);
    CHECK(!memcmp(view, bytes, len) && !strcmp(probe_monitors(), "memhooks+uffd"));
}

static void a_view_of_a_library_is_read_but_never_patched(void) { check_view(0, PROT_READ | PROT_EXEC); }
static void nor_is_a_later_and_writable_one(void) { check_view(1, PROT_READ | PROT_WRITE | PROT_EXEC); }

static void *keep_hitting(void *buffer) {
    while (probe_hits(buffer)) sched_yield();
    FAIL("a request has missed");
}

/* This program has a system call of its own, and the loader maps it before it refuses. */
static void a_load_that_fails_leaves_nothing_behind(void) {
    CHECK(!pthread_create(&(pthread_t){0}, NULL, keep_hitting, cached_buffer()));
    int before = for_each_code(NULL);
    for (int round = 0; round < 200; round++) CHECK(!dlopen("/proc/self/exe", RTLD_NOW) && !dlclose(load("SMALL_CALL")));
    CHECK(for_each_code(NULL) < before + 8);
    _exit(0);
}

static void an_executable_arena_is_not_made_resident(void) {
    char *buffer = cached_buffer();
    int files[] = {open("/dev/zero", O_RDWR), memfd_create("arena", 0), fileno(tmpfile())};
    for (int i = 0; i < 3; i++) {
        CHECK(i == 0 || !ftruncate(files[i], 256 * MiB));
        CHECK(mmap(NULL, 256 * MiB, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE, files[i], 0) != MAP_FAILED);
    }
    wait_until_cached(buffer);
    CHECK(number_after("/proc/self/status", "VmHWM:") < 64 * 1024);
}

static void a_file_may_shrink_while_it_is_read(void) {
    char *buffer = cached_buffer(), path[] = "/tmp/mrcache-code-XXXXXX";
    int file = mkstemp(path);
    for (int round = 0; round < 20; round++) {
        CHECK(!ftruncate(file, 64 * MiB));
        char *code = mmap(NULL, 64 * MiB, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
        CHECK(probe_is_fresh(buffer) && !usleep(200 * round) && !munmap(code, 64 * MiB) && !ftruncate(file, 0));
        wait_until_cached(buffer);
    }
    CHECK(!unlink(path));
}

static void the_search_takes_none_of_the_programs_descriptors(void) {
    char *buffer = cached_buffer();
    discard_t *function = (discard_t *)dlsym(load("LARGE_CALL"), "discard");
    struct stat library, opened;
    CHECK(!stat(getenv("LARGE_CALL"), &library) && !probe_hits(map(PROBE_LEN)) && probe_was_uncached());
    for (int round = 0; round < 500; round++, usleep(100))
        for (int file = 0; file < 32; file++)
            CHECK(fstat(file, &opened) || opened.st_ino != library.st_ino || opened.st_dev != library.st_dev);
    check_discards_are_heard(function, buffer);
}

/* A file of one page, which has a copy of `code` amid instructions that do nothing. */
static int file_of_code(char *path, const char *code, size_t len) {
    char page[PAGE];
    memcpy((char *)memset(page, 0x90, PAGE) + 256, code, len);
    int file = mkstemp(path);
    CHECK_EQ(write(file, page, PAGE), PAGE);
    return file;
}

static void the_search_leaves_the_programs_locks_alone(void) {
    char *buffer = cached_buffer(), path[] = "/tmp/mrcache-code-XXXXXX";
    int file = file_of_code(path, "", 0);
    struct flock lock = {.l_type = F_WRLCK};
    CHECK(!fcntl(file, F_SETLK, &lock) && mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
    wait_until_cached(buffer);
    CHECK(!unlink(path) && !fcntl(file, F_OFD_GETLK, &lock));
    CHECK_EQ(lock.l_type, F_WRLCK);
}

static void code_is_not_judged_by_what_its_file_holds_later(void) {
    char *buffer = cached_buffer();
    for (int round = 0; round < 4; round++) {
        char path[] = "/tmp/mrcache-code-XXXXXX";
        /* mov $28, %eax; syscall; ret */
        int file = file_of_code(path, "\xb8\x1c\0\0\0\x0f\x05\xc3", 8);
        if (round / 2) usleep(30000);
        char *code = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
        CHECK(!((long (*)(char *, size_t, long))code)(buffer, PROBE_LEN, MADV_DONTNEED) && !munmap(code, PAGE));
        CHECK(round % 2 ? !ftruncate(file, 0) : pwrite(file, "\x90\x90", 2, 256 + 5) == 2);
        wait_until_cached(buffer);
        CHECK(!unlink(path));
    }
}

static void a_search_that_gets_no_thread_says_so_and_is_made_up_for(void) {
    char *buffer = cached_buffer();
    int file = open(getenv("SMALL"), O_RDONLY);
    struct rlimit limit;
    /* The limit does not hold for root. */
    CHECK((getuid() || !setuid(65534)) && !getrlimit(RLIMIT_NPROC, &limit));
    CHECK(!setrlimit(RLIMIT_NPROC, &(struct rlimit){0, limit.rlim_max}));
    CHECK(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
    CHECK(!probe_is_cached(buffer) && strstr(probe_reason(), "no thread can be started"));
    CHECK(!setrlimit(RLIMIT_NPROC, &limit));
    wait_until_cached(buffer);
}

static void trim(char *start, size_t len, long offset, const char *path) {
    (void)offset, (void)path;
    CHECK(!madvise(start, len, MADV_DONTNEED));
}

static void map_again(char *start, size_t len, long offset, const char *path) {
    CHECK(!path || mmap(start, len, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, open(path, O_RDONLY), offset) == start);
}

static void check_every_patch(char *buffer, void *library) {
    check_discards_are_heard(through_libc, buffer);
    check_discards_are_heard(discard, buffer);
    check_discards_are_heard((discard_t *)dlsym(library, "discard"), buffer);
    CHECK(!strcmp(probe_monitors(), "memhooks"));
}

static void trimming_code_spares_the_patches_and_the_entries(void) {
    char *buffer = cached_buffer();
    void *library = load("SMALL_CALL");
    for_each_code(trim);
    CHECK(probe_hits(buffer));
    check_every_patch(buffer, library);
}

static void code_that_is_mapped_again_is_patched_again(void) {
    char *buffer = cached_buffer();
    void *library = load("SMALL_CALL");
    for_each_code(map_again);
    check_every_patch(buffer, library);
}

CASES(CASE(no_request_waits_for_the_loaders_lock), CASE(a_harmless_library_retires_nothing),
      CASE(the_opening_leaves_a_large_library_to_a_thread), CASE(so_does_the_loader),
      CASE(a_view_of_a_library_is_read_but_never_patched), CASE(nor_is_a_later_and_writable_one),
      CASE(a_load_that_fails_leaves_nothing_behind), CASE(an_executable_arena_is_not_made_resident),
      CASE(a_file_may_shrink_while_it_is_read), CASE(trimming_code_spares_the_patches_and_the_entries),
      CASE(code_that_is_mapped_again_is_patched_again), CASE(the_search_takes_none_of_the_programs_descriptors),
      CASE(the_search_leaves_the_programs_locks_alone), CASE(code_is_not_judged_by_what_its_file_holds_later),
      CASE(a_search_that_gets_no_thread_says_so_and_is_made_up_for))
