/*
 * mrcache: the group of an MPI communicator, for windows.
 * It is compiled against the caller's MPI. The library itself depends on none.
 */
#ifndef MRCACHE_MPI_H
#define MRCACHE_MPI_H

#include <errno.h>
#include <mpi.h>
#include <mrcache.h>
#include <string.h>

static inline int mrcache_mpi_reduce_min_(void *context, int64_t *values, size_t count) {
    MPI_Comm comm = MPI_Comm_f2c((MPI_Fint)(intptr_t)context);
    int status = MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_INT64_T, MPI_MIN, comm);
    return status == MPI_SUCCESS ? 0 : -ECOMM;
}

static inline int mrcache_mpi_gather_(void *context, const void *mine, size_t len, void *all) {
    MPI_Comm comm = MPI_Comm_f2c((MPI_Fint)(intptr_t)context);
    int status = MPI_Allgather(mine, (int)len, MPI_BYTE, all, (int)len, MPI_BYTE, comm);
    return status == MPI_SUCCESS ? 0 : -ECOMM;
}

/**
 * The group of an intra-communicator. Any other gives a group of size 0, which the windows refuse.
 *
 * Ownership: the communicator is not duplicated, and must last while the group is used.
 * Threads: as MPI's thread level allows.
 */
static inline mrcache_group_t mrcache_mpi_group(MPI_Comm comm) {
    mrcache_group_t group;
    int inter = 1;
    memset(&group, 0, sizeof group);
    group.struct_size = sizeof group;
    group.reduce_min = mrcache_mpi_reduce_min_;
    group.gather = mrcache_mpi_gather_;
    if (comm != MPI_COMM_NULL && MPI_Comm_test_inter(comm, &inter) == MPI_SUCCESS && !inter) {
        group.context = (void *)(intptr_t)MPI_Comm_c2f(comm);
        MPI_Comm_rank(comm, &group.rank);
        MPI_Comm_size(comm, &group.size);
    }
    return group;
}

#endif
