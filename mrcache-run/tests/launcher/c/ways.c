/* An MPI program of two ranks. Rank 0 sends a buffer, replaces its pages in one of the ways of
 * docs/coexistence.md, writes other bytes and sends it again. Rank 1 prints the ways after which it
 * got wrong bytes. With the argument `put`, the bytes go through a window instead. */
#define _GNU_SOURCE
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

#define MUST(holds) ((holds) ? (void)0 : (printf("line %d: not %s\n", __LINE__, #holds), fflush(NULL), abort()))

/* Every transport sends a message of this size from the program's own pages. */
enum { SIZE = 512 << 10, PAGE = 4096, WAYS = 16, DONTNEED_LOCKED = 24 };
enum { WRITABLE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static inline __attribute__((always_inline)) long inline_call(long number, void *a, long b, long c, long d) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = -1, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

/* An address far from those that the kernel hands out, so that no other thread fills a hole. */
static char *unused(void) {
    static uintptr_t next = 0x200000000000;
    return (char *)(next += 16 * SIZE);
}

static char *map(char *at, size_t size, int flags) {
    MUST(mmap(at, size, WRITABLE, flags, -1, 0) == at);
    return at;
}

/* Fills a hole without libc, so that the new mapping does not give the change away. */
static void refill(char *at) {
    MUST(inline_call(SYS_mmap, at, SIZE, WRITABLE, PRIVATE | MAP_FIXED_NOREPLACE) == (long)at);
}

static char *attach(char *at, int flags) {
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    char *attached = shmat(id, at, flags);
    shmctl(id, IPC_RMID, NULL);
    MUST(attached == at);
    return at;
}

static char *page_in(void *block) {
    return (char *)(((uintptr_t)block + PAGE - 1) & -(uintptr_t)PAGE);
}

/* What `replace` needs besides the buffer: a block of the heap, or a library. */
static void *owner;

static char *make(int way) {
    switch (way) {
    case 2: return page_in(owner = malloc(40 << 20));
    case 3: return page_in(owner = sbrk(SIZE + PAGE));
    case 5: return map(unused(), 2 * SIZE, PRIVATE) + SIZE;
    case 9: return map(unused(), SIZE, MAP_SHARED | MAP_ANONYMOUS);
    case 10: return attach(unused(), 0);
    case 14:
        MUST(owner = dlopen(getenv("BUFFER_LIBRARY"), RTLD_NOW));
        return page_in(dlsym(owner, "buffer"));
    default: return map(unused(), SIZE, PRIVATE);
    }
}

static void replace(int way, char *at) {
    char *top = (char *)owner + SIZE + PAGE;
    switch (way) {
    case 1: MUST(munmap(at, SIZE) == 0), refill(at); break;
    case 2: free(owner), refill(at); break;
    case 3: MUST(sbrk(-SIZE - PAGE) == top), MUST(inline_call(SYS_brk, top, 0, 0, 0) == (long)top); break;
    case 4: map(at, SIZE, PRIVATE | MAP_FIXED); break;
    case 5: MUST(mremap(at - SIZE, 2 * SIZE, SIZE, 0) == at - SIZE), refill(at); break;
    case 6: MUST(mremap(map(unused(), SIZE, PRIVATE), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at); break;
    case 7: MUST(madvise(at, SIZE, MADV_DONTNEED) == 0); break;
    case 8: MUST(madvise(at, SIZE, DONTNEED_LOCKED) == 0); break;
    case 9: MUST(madvise(at, SIZE, MADV_REMOVE) == 0); break;
    case 10: MUST(shmdt(at) == 0), refill(at); break;
    case 11: attach(at, SHM_REMAP); break;
    case 12: MUST(syscall(SYS_munmap, at, SIZE) == 0), refill(at); break;
    case 13: MUST(syscall(SYS_madvise, at, SIZE, MADV_DONTNEED) == 0); break;
    case 14: MUST(dlclose(owner) == 0), refill(at); break;
    case 15: MUST(inline_call(SYS_munmap, at, SIZE, 0, 0) == 0), map(at, SIZE, PRIVATE); break;
    case 16: MUST(inline_call(SYS_madvise, at, SIZE, MADV_DONTNEED, 0) == 0); break;
    }
}

static char inbox[SIZE];
static MPI_Win window = MPI_WIN_NULL;

/* Moves a buffer full of `byte` from rank 0 to rank 1, which returns whether that is what came. */
static int transfer(int rank, char *buffer, char byte) {
    if (rank == 0) memset(buffer, byte, SIZE);
    if (window != MPI_WIN_NULL) {
        MPI_Win_fence(0, window);
        if (rank == 0) MPI_Put(buffer, SIZE, MPI_CHAR, 1, 0, SIZE, MPI_CHAR, window);
        MPI_Win_fence(0, window);
    } else if (rank == 0) {
        MPI_Send(buffer, SIZE, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(inbox, SIZE, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    return rank == 0 || (inbox[0] == byte && memcmp(inbox, inbox + 1, SIZE - 1) == 0);
}

int main(int count, char **arguments) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (count > 1 && strcmp(arguments[1], "put") == 0) {
        MPI_Win_create(inbox, SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    }
    /* This leaves malloc so much room that it does not move the break during way 3. */
    mallopt(M_TRIM_THRESHOLD, 1 << 30), mallopt(M_MMAP_THRESHOLD, 32 << 20);
    void *volatile room = malloc(24 << 20);
    free(room);

    char wrong[4 * WAYS] = "";
    for (int way = 1; way <= WAYS; way++) {
        char *buffer = rank == 0 ? make(way) : NULL;
        MUST(transfer(rank, buffer, 2 * way));
        if (rank == 0) replace(way, buffer);
        if (!transfer(rank, buffer, 2 * way + 1)) sprintf(strchr(wrong, 0), " %d", way);
    }
    if (rank == 1) printf("wrong bytes after:%s.\n", *wrong ? wrong : " none");
    if (window != MPI_WIN_NULL) MPI_Win_free(&window);
    return MPI_Finalize();
}
