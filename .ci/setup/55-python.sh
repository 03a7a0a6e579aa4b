apt_install binutils build-essential libopenmpi-dev openmpi-bin

# pip_install ENV ARGUMENT...
pip_install() {
    "$TOOLS/$1/bin/python" -m pip install -q --disable-pip-version-check --root-user-action=ignore "${@:2}"
}

# The oldest Python that the wheel serves.
conda_env python python=3.11 pip
pip_install python 'numpy==2.4.*' 'pytest==9.*' 'ruff==0.17.*'
# A later one, with PyTorch for the CPU.
conda_env pytorch python=3.12 'pytorch=2.13=cpu_generic*' numpy pip pytest=9
# NIXL would bring PyTorch for CUDA, which it can do without.
for environment in python pytorch; do
    pip_install $environment 'mypy==2.5.*'
    pip_install $environment --no-deps nixl==1.5.2 nixl-cu12==1.5.2
done

# The wheel is linked with this glibc.
conda_env glibc-2.28 sysroot_linux-64=2.28
conda_env libgcc libgcc
conda_env libgcc-static libgcc-devel_linux-64=13.4.0
# For the stand-in driver, and for verbs.
conda_env cuda cuda-cudart-dev_linux-64=13.2 cuda-driver-dev_linux-64=13.2
# shellcheck source=.ci/setup/60-guest.sh
source .ci/setup/60-guest.sh
