apt_install build-essential musl pkg-config
# The file systems that mapped files are tried on.
apt_install btrfs-progs e2fsprogs mount xfsprogs
# The programs that the default settings are tried on.
apt_install gfortran golang-go libopenblas0-pthread liburing-dev python3-numpy
conda_env ucx ucx=1.22
# No test may be skipped, so the tests need what these parts install.
for part in .ci/setup/*-{uffd,c,window,peers}.sh; do
    # shellcheck disable=SC1090
    source "$part"
done
