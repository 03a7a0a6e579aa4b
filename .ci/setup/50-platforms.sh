apt_install binutils musl qemu-user valgrind \
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-powerpc64le-linux-gnu libc6-dev-ppc64el-cross
for version in 2.17 2.28 2.34 2.39; do
    conda_env "glibc-$version" "sysroot_linux-64=$version"
done
conda_env libgcc libgcc # Debian's needs a newer glibc than those.
rustup --quiet target add aarch64-unknown-linux-gnu powerpc64le-unknown-linux-gnu x86_64-unknown-linux-musl
