# The guest runs this machine's own programs and libraries.
apt_install build-essential ibverbs-providers iproute2 libibverbs-dev xz-utils zstd
# rdma-sys, for verbs-reg's `link` feature. It does not build with libclang 16 or later.
apt_install libclang-14-dev librdmacm-dev pkg-config
# The sideway example needs that libclang too.
apt_install cmake
# The first boot downloads QEMU and a kernel.
[[ -e $TOOLS/guest-linux-6.1/contents ]] || as_root apt-get -qq update
