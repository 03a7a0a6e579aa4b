# Both versions of Open MPI, other MPIs, and other people's programs to run under the launcher.
apt_install build-essential pkg-config libopenmpi-dev openmpi-bin libmpich-dev mpich python3-mpi4py \
    libucx-dev ucx-utils libfabric-bin netpipe-openmpi hpcc heaptrack groff-base
conda_env openmpi5 openmpi=5.0
conda_env mpich mpich=4.3
conda_env julia julia=1.12
# Intel MPI, and an older one whose providers do not export the function that takes a monitor.
conda_env python python=3.11 pip
[[ -e $TOOLS/intel-mpi/bin/mpiexec ]] || "$TOOLS/python/bin/python" -m pip install -q --disable-pip-version-check \
    --root-user-action=ignore --prefix "$TOOLS/intel-mpi" impi-rt==2021.19.3 modified-libfabric==2.6.14
conda_env impi impi_rt=2021.17
# shellcheck source=.ci/setup/60-guest.sh
source .ci/setup/60-guest.sh
