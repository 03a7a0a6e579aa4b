# The windows' `mpi` feature is part of the interface.
apt_install libopenmpi-dev
