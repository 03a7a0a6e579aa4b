apt_install build-essential pkg-config
conda_env ucx ucx=1.22
