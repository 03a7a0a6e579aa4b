apt_install libjemalloc2 libmimalloc2.0 libtcmalloc-minimal4
conda_env ucx ucx=1.22
# Hugetlb pages, and the guest.
source .ci/setup/40-uffd.sh
source .ci/setup/60-guest.sh
