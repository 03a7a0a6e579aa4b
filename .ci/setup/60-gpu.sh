# The vendors' headers, for the stand-in drivers, and their real libraries, which find no device.
apt_install binutils libamdhip64-dev python3-pip unzip
conda_env cuda cuda-cudart-dev_linux-64=13.2 cuda-driver-dev_linux-64=13.2
conda_env hip6 hip-runtime-amd=6.3

# gpu-check is linked with an old glibc, so that it runs on any cluster.
conda_env glibc-2.17 sysroot_linux-64=2.17
conda_env libgcc libgcc

# Neither Debian 12 nor conda-forge has the headers of HIP 6. Triton's wheel carries AMD's 6.1.
if [[ ! -d $TOOLS/hip6-headers ]]; then
    unpacked=$(mktemp -d "$TOOLS/hip6-headers.XXXXXX")
    python3 -m pip download -q --no-cache-dir --no-deps --only-binary :all: --python-version 3.11 \
        -d "$unpacked" triton==3.2.0
    unzip -q "$unpacked"/*.whl 'triton/backends/amd/include/*' -d "$unpacked"
    mv "$unpacked/triton/backends/amd/include" "$TOOLS/hip6-headers"
    rm -r "$unpacked"
fi

# The example runs in the guest.
source .ci/setup/60-guest.sh
