/* Checks whether an MPI ever sends old bytes from a buffer whose pages have been replaced.
 *
 *     mpicc -o mrcache-check mrcache-check.c -ldl
 *     mpirun -np 2 ./mrcache-check
 *     mpirun -np 2 mrcache-run ./mrcache-check
 *
 * Put the two ranks on two nodes, or else no NIC is involved. Rank 0 sends a buffer, replaces its
 * pages in one of 16 ways, writes other bytes and sends it again. Rank 1 compares what it gets.
 * The exit status is 1 if any bytes were wrong, and 2 if the check could not be made.
 *
 * --put           sends with MPI_Put instead of MPI_Send.
 * --library FILE  also tries `dlclose`. Build FILE with `cc -shared -fPIC -DLIBRARY mrcache-check.c`. */

/* Transports send a message of this size from the program's own pages. */
enum { SIZE = 512 << 10, LARGEST_PAGE = 64 << 10 };

#ifdef LIBRARY
char buffer[SIZE + LARGEST_PAGE];
#else
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <malloc.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *const WAYS[] = {
    NULL,
    "munmap",
    "free of a large block",
    "a shrinking sbrk",
    "mmap with MAP_FIXED",
    "a shrinking mremap",
    "mremap onto it",
    "MADV_DONTNEED",
    "MADV_DONTNEED_LOCKED",
    "MADV_REMOVE",
    "shmdt",
    "shmat with SHM_REMAP",
    "syscall(SYS_munmap)",
    "syscall(SYS_madvise)",
    "dlclose",
    "an inline munmap, then mmap",
    "an inline madvise",
};
enum { LAST_WAY = sizeof WAYS / sizeof *WAYS - 1, DONTNEED_LOCKED = 24 };
enum { WRITABLE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

/* A system call that libc does not see. `mmap` gets no file. */
static inline __attribute__((always_inline)) long inline_call(long number, void *a, long b, long c, long d) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = -1, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = (long)a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = -1, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#else
#define LACKS_INLINE_CALLS
    return syscall(number, a, b, c, d, -1L, 0L);
#endif
}

/* Each way gets addresses of its own, far below those that the kernel is handing out, so that no
 * other thread fills a hole. Returns null if it cannot map there. */
static char *map_anew(size_t size, int flags) {
    static char *next;
    if (!next) {
        next = mmap(NULL, SIZE, PROT_NONE, PRIVATE, -1, 0);
        next = (char *)(((uintptr_t)next - (64UL << 30)) & -(uintptr_t)SIZE);
    }
    next -= 16 * SIZE;
    return mmap(next, size, WRITABLE, flags, -1, 0) == next ? next : NULL;
}

/* Fills a hole without libc, so that the new mapping does not give the change away. */
static int refill(char *at) {
    return inline_call(SYS_mmap, at, SIZE, WRITABLE, PRIVATE) == (long)at;
}

static int attach_over(char *at) {
    int id = shmget(IPC_PRIVATE, SIZE, 0600), is_attached = shmat(id, at, SHM_REMAP) == at;
    shmctl(id, IPC_RMID, NULL);
    return is_attached;
}

static char *page_in(void *block) {
    uintptr_t page = getpagesize();
    return block && block != (void *)-1 ? (char *)(((uintptr_t)block + page - 1) & -page) : NULL;
}

static const char *library;
/* What `replace` needs besides the buffer: a block of the heap, or the library. */
static void *owner;

/* Returns null if this way cannot be tried here. */
static char *make(int way) {
    char *at;
#ifdef LACKS_INLINE_CALLS
    if (way >= 15) return NULL;
#endif
    switch (way) {
    case 2: return page_in(owner = malloc(40 << 20));
    case 3: return page_in(owner = sbrk(SIZE + LARGEST_PAGE));
    case 5: return (at = map_anew(2 * SIZE, PRIVATE)) ? at + SIZE : NULL;
    case 9: return map_anew(SIZE, MAP_SHARED | MAP_ANONYMOUS);
    case 10: return (at = map_anew(SIZE, PRIVATE)) && attach_over(at) ? at : NULL;
    case 14: return library && (owner = dlopen(library, RTLD_NOW)) ? page_in(dlsym(owner, "buffer")) : NULL;
    default: return map_anew(SIZE, PRIVATE);
    }
}

/* Returns whether there are new pages at the address. */
static int replace(int way, char *at) {
    char *other, *top = (char *)owner + SIZE + LARGEST_PAGE;
    switch (way) {
    case 1: return munmap(at, SIZE) == 0 && refill(at);
    case 2: return free(owner), refill(at);
    case 3: return sbrk(0) == top && sbrk(-SIZE - LARGEST_PAGE) == top && inline_call(SYS_brk, top, 0, 0, 0) == (long)top;
    case 4: return mmap(at, SIZE, WRITABLE, PRIVATE | MAP_FIXED, -1, 0) == at;
    case 5: return mremap(at - SIZE, 2 * SIZE, SIZE, 0) == at - SIZE && refill(at);
    case 6: return (other = map_anew(SIZE, PRIVATE)) && mremap(other, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at;
    case 7: return madvise(at, SIZE, MADV_DONTNEED) == 0;
    case 8: return madvise(at, SIZE, DONTNEED_LOCKED) == 0;
    case 9: return madvise(at, SIZE, MADV_REMOVE) == 0;
    case 10: return shmdt(at) == 0 && refill(at);
    case 11: return attach_over(at);
    case 12: return syscall(SYS_munmap, at, SIZE) == 0 && refill(at);
    case 13: return syscall(SYS_madvise, at, SIZE, MADV_DONTNEED) == 0;
    case 14: return dlclose(owner) == 0 && refill(at);
    case 15: return inline_call(SYS_munmap, at, SIZE, 0, 0) == 0 && mmap(at, SIZE, WRITABLE, PRIVATE, -1, 0) == at;
    default: return inline_call(SYS_madvise, at, SIZE, MADV_DONTNEED, 0) == 0;
    }
}

static int rank;
static char inbox[SIZE];
static MPI_Win window;
static int uses_window;

/* Tells both ranks what `root` has found. */
static int shared(int root, int finding) {
    MPI_Bcast(&finding, 1, MPI_INT, root, MPI_COMM_WORLD);
    return finding;
}

/* Moves a buffer full of `byte` from rank 0 to rank 1, and returns whether that is what came. */
static int transfer(char *buffer, char byte) {
    if (rank == 0) memset(buffer, byte, SIZE);
    if (uses_window) {
        MPI_Win_fence(0, window);
        if (rank == 0) MPI_Put(buffer, SIZE, MPI_CHAR, 1, 0, SIZE, MPI_CHAR, window);
        MPI_Win_fence(0, window);
    } else if (rank == 0) {
        MPI_Send(buffer, SIZE, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(inbox, SIZE, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    return shared(1, inbox[0] == byte && memcmp(inbox, inbox + 1, SIZE - 1) == 0);
}

enum outcome { RIGHT, WRONG, NOT_TRIED };

static enum outcome try_way(int way) {
    char *buffer = rank == 0 ? make(way) : NULL;
    if (!shared(0, buffer != NULL)) return NOT_TRIED;
    if (!transfer(buffer, 2 * way)) return WRONG;
    if (!shared(0, rank == 0 && replace(way, buffer))) return NOT_TRIED;
    return transfer(buffer, 2 * way + 1) ? RIGHT : WRONG;
}

int main(int count, char **arguments) {
    int ranks, is_misused = 0, length;
    for (int index = 1; index < count; index++) {
        if (strcmp(arguments[index], "--put") == 0) uses_window = 1;
        else if (strcmp(arguments[index], "--library") == 0 && index + 1 < count) library = arguments[++index];
        else is_misused = 1;
    }
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (is_misused || ranks != 2) {
        if (rank == 0) fputs("usage: mpirun -np 2 mrcache-check [--put] [--library FILE]\n", stderr);
        return MPI_Finalize(), 2;
    }
    char node[MPI_MAX_PROCESSOR_NAME] = "", other[MPI_MAX_PROCESSOR_NAME] = "";
    MPI_Get_processor_name(rank == 0 ? node : other, &length);
    MPI_Bcast(other, sizeof other, MPI_CHAR, 1, MPI_COMM_WORLD);
    if (rank == 0 && strcmp(node, other) == 0) printf("both ranks are on %s, so this may not involve a NIC\n", node);
    if (uses_window) MPI_Win_create(inbox, SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    /* This leaves malloc so much room that it does not move the break during way 3. */
    mallopt(M_TRIM_THRESHOLD, 1 << 30), mallopt(M_MMAP_THRESHOLD, 32 << 20);
    void *volatile room = malloc(24 << 20);
    free(room);

    char wrong[4 * LAST_WAY] = "";
    for (int way = 1; way <= LAST_WAY; way++) {
        static const char *const WORDS[] = {"right", "WRONG", "not tried"};
        enum outcome outcome = try_way(way);
        if (outcome == WRONG) sprintf(strchr(wrong, 0), " %d", way);
        if (rank == 0) printf("%2d  %-28s %s\n", way, WAYS[way], WORDS[outcome]), fflush(stdout);
    }
    if (rank == 0) printf("wrong bytes after:%s.\n", *wrong ? wrong : " none"), fflush(stdout);
    if (uses_window) MPI_Win_free(&window);
    return MPI_Finalize(), *wrong != 0;
}
#endif
