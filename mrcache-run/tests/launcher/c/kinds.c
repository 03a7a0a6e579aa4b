/* An MPI program of two ranks. Rank 0 sends each kind of buffer many times, and each kind has a length
 * of its own, by which a probe in the kernel tells their registrations apart. */
#define _GNU_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

enum kind { HEAP, MOVED_ONTO, DISCARDED, SHARED, SYSTEM_V, WINDOW, FREED, WARM_UP };
enum { SENDS = 30, WRITABLE = PROT_READ | PROT_WRITE, LARGE_BLOCK = 40 << 20, ROOM = 1 << 20 };

/* As in guest.rs. */
static int length_of(enum kind kind) {
    return (260 + 16 * kind) << 10;
}

static char *map(int flags) {
    return mmap(NULL, ROOM, WRITABLE, flags | MAP_ANONYMOUS, -1, 0);
}

static int rank, stale;

static void send_from(char *buffer, enum kind kind) {
    static char inbox[ROOM];
    int length = length_of(kind);
    for (char byte = 1; byte <= SENDS; byte++) {
        if (rank == 1) {
            MPI_Recv(inbox, length, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            stale += inbox[length / 2] != byte;
            continue;
        }
        if (kind == FREED) buffer = malloc(LARGE_BLOCK);
        if (kind == MOVED_ONTO && byte == SENDS / 2) mremap(map(MAP_PRIVATE), ROOM, ROOM, MREMAP_MAYMOVE | MREMAP_FIXED, buffer);
        if (kind == DISCARDED && byte == SENDS / 2) syscall(SYS_madvise, buffer, ROOM, MADV_DONTNEED);
        /* In a block of the heap, this keeps clear of the neighbours' pages. */
        char *bytes = kind == HEAP || kind == FREED ? buffer + ROOM / 4 : buffer;
        MPI_Send(memset(bytes, byte, length), length, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
        if (kind == FREED) free(buffer);
    }
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    send_from(map(MAP_PRIVATE), WARM_UP);
    send_from(malloc(ROOM), HEAP);
    send_from(map(MAP_PRIVATE), MOVED_ONTO);
    send_from(map(MAP_PRIVATE), DISCARDED);
    send_from(map(MAP_SHARED), SHARED);

    int segment = shmget(IPC_PRIVATE, ROOM, 0600);
    char *buffer = shmat(segment, NULL, 0);
    shmctl(segment, IPC_RMID, NULL);
    send_from(buffer, SYSTEM_V);

    MPI_Comm node;
    MPI_Win window;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Win_allocate_shared(ROOM, 1, MPI_INFO_NULL, node, &buffer, &window);
    send_from(buffer + ROOM / 4, WINDOW);
    MPI_Win_free(&window);

    send_from(NULL, FREED);
    if (rank == 1) printf("stale sends: %d\n", stale);

    /* MPICH destroys its UCX worker without waiting for the other rank, which may then wait for ever
     * for an acknowledgement. So both ranks first let those arrive. */
    MPI_Barrier(MPI_COMM_WORLD);
    for (int turn = 0, has_message; turn < 200; turn++) {
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &has_message, MPI_STATUS_IGNORE);
        usleep(5000);
    }
    return MPI_Finalize();
}
