# Both versions of Open MPI, another MPI, and other people's programs to run under the launcher.
apt_install build-essential pkg-config libopenmpi-dev openmpi-bin libmpich-dev mpich python3-mpi4py \
    libucx-dev ucx-utils libfabric-bin netpipe-openmpi hpcc
conda_env openmpi5 openmpi=5.0
# shellcheck source=.ci/setup/60-guest.sh
source .ci/setup/60-guest.sh
