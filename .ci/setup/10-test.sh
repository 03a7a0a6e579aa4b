apt_install build-essential musl pkg-config
conda_env ucx ucx=1.22
# No test may be skipped, so the tests need what these parts install.
for part in .ci/setup/*-{uffd,c,window,peers}.sh; do
    # shellcheck disable=SC1090
    source "$part"
done
