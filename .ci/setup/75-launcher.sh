# Both versions of Open MPI, other MPIs, and other people's programs to run under the launcher.
apt_install build-essential pkg-config libopenmpi-dev openmpi-bin libmpich-dev mpich python3-mpi4py \
    libucx-dev ucx-utils libfabric-bin netpipe-openmpi hpcc heaptrack groff-base
conda_env openmpi5 openmpi=5.0
conda_env mpich mpich=4.3
conda_env impi impi_rt=2021.17
conda_env julia julia=1.12
# shellcheck source=.ci/setup/60-guest.sh
source .ci/setup/60-guest.sh
