/* The calls of mpi.rs. MPI's types and constants differ from one implementation to the next, so
 * a communicator crosses over as its Fortran handle. Each returns an MPI error code. */
#include <mpi.h>
#include <stdint.h>

static int is_running(void) {
    int initialized = 0, finalized = 1;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    return initialized && !finalized;
}

/* These two are ours. */
enum { NOT_RUNNING = -1, NOT_INTRA = -2 };

/* A null `comm` stands for the world. */
int mrcache_window_mpi_open(const MPI_Comm *comm, int64_t *handle, int *rank, int *size) {
    if (!is_running()) return NOT_RUNNING;
    MPI_Comm chosen = comm ? *comm : MPI_COMM_WORLD;
    int inter = 0;
    if (chosen == MPI_COMM_NULL) return NOT_INTRA;
    int status = MPI_Comm_test_inter(chosen, &inter);
    if (status != MPI_SUCCESS) return status;
    if (inter) return NOT_INTRA;
    *handle = MPI_Comm_c2f(chosen);
    status = MPI_Comm_rank(chosen, rank);
    return status != MPI_SUCCESS ? status : MPI_Comm_size(chosen, size);
}

int mrcache_window_mpi_reduce_min(int64_t handle, int64_t *values, int count) {
    if (!is_running()) return NOT_RUNNING;
    MPI_Comm comm = MPI_Comm_f2c((MPI_Fint)handle);
    return MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_MIN, comm);
}

int mrcache_window_mpi_gather(int64_t handle, const void *mine, int len, void *all) {
    if (!is_running()) return NOT_RUNNING;
    return MPI_Allgather(mine, len, MPI_BYTE, all, len, MPI_BYTE, MPI_Comm_f2c((MPI_Fint)handle));
}
