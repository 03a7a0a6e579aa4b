# Unmodified programs under the launcher, on Soft-RoCE.
cc -fsyntax-only -Wall -Wextra -Werror mrcache-preload/shim/*.c
export TESTKIT_LAUNCHER_PREFIX=$PWD/target/scratch/launcher-release
cargo xtask install --prefix "$TESTKIT_LAUNCHER_PREFIX"
# This also compiles the programs, which is slow to do in the guest.
cargo test --locked -p mrcache-run --test launcher
cargo xtask guest --timeout 1500 --test --locked -p mrcache-run --test launcher -- --ignored --nocapture --test-threads 1
