apt_install libibverbs-dev libopenmpi-dev openmpi-bin
# The RDMA test runs in the guest.
source .ci/setup/60-guest.sh
