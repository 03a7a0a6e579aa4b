apt_install binutils musl qemu-user valgrind \
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-powerpc64le-linux-gnu libc6-dev-ppc64el-cross
for version in 2.17 2.28 2.34 2.39; do
    conda_env "glibc-$version" "sysroot_linux-64=$version"
done
# conda-forge has nothing newer, so this is Debian 13's. It is unpacked, and not installed.
if [[ ! -e $TOOLS/glibc-2.41 ]]; then
    work=$(mktemp -d -p "$TOOLS")
    mkdir -p "$work/lists/partial"
    keys=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [signed-by=$keys] http://deb.debian.org/debian trixie main" >"$work/sources.list"
    apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$work/lists" -o Dir::State::Status=/dev/null -o "Dir::Cache=$work"
        -o APT::Sandbox::User=root)
    (cd "$work" && "${apt[@]}" update && "${apt[@]}" download libc6 && dpkg-deb -x libc6_*.deb root)
    mv "$work/root/usr/lib/x86_64-linux-gnu" "$TOOLS/glibc-2.41"
    rm -rf "$work"
fi
conda_env libgcc libgcc # Debian's needs a newer glibc than those.
rustup --quiet target add aarch64-unknown-linux-gnu powerpc64le-unknown-linux-gnu x86_64-unknown-linux-musl
