# How the set-up scripts install things. Each function does nothing if its work is done.

# The same folder as `tools_dir` in xtask.
TOOLS="${XDG_CACHE_HOME:-$HOME/.cache}/mrcache"

as_root() {
    if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

# apt_install PACKAGE...
apt_install() {
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_env NAME SPEC...: installs conda-forge's packages in $TOOLS/NAME.
conda_env() {
    local prefix="$TOOLS/$1"
    shift
    [[ $(cat "$prefix/.specs" 2>/dev/null) != "$*" ]] || return 0
    command -v micromamba >/dev/null || {
        echo "error: micromamba is needed to install $* (https://mamba.readthedocs.io)" >&2
        return 1
    }
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@"
    echo "$*" >"$prefix/.specs"
}
