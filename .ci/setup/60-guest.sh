# The guest runs this machine's own programs and libraries.
apt_install build-essential ibverbs-providers iproute2 libibverbs-dev xz-utils
# Its first boot downloads QEMU and a kernel.
[[ -e $TOOLS/guest/contents ]] || as_root apt-get -qq update
