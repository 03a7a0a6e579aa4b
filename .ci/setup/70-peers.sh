# The peers, with their headers.
apt_install build-essential pkg-config libfabric-dev libopenmpi-dev libucx-dev openmpi-bin
conda_env ucx ucx=1.22
# The guest, for libfabric's verbs provider.
# shellcheck source=.ci/setup/60-guest.sh
source .ci/setup/60-guest.sh
