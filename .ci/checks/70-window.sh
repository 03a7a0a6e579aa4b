# Windows under Open MPI, with 2 and 4 ranks. `cargo xtask test` runs them on threads, and from C.
window=(--locked -p mrcache-window --features "mpi,verbs")
cargo clippy "${window[@]}" --all-targets -- -D warnings
# The build script only warns, so that a vendor's header cannot break a user's build.
mpicc -fsyntax-only -Wall -Wextra -Werror mrcache-window/src/{collective/mpi,readers/verbs}.c
cargo test "${window[@]}" --test ranks mpi::

cargo build "${window[@]}" --examples
for ranks in 2 4; do
    for expected in "allocate_until_full:carried on" "dynamic_put_get:got back .*: hello from rank"; do
        program=${CARGO_TARGET_DIR:-target}/debug/examples/${expected%%:*}
        output=$(mrcache-window/tests/mpirun -n $ranks "$program")
        echo "$output"
        [[ $(grep -c "${expected#*:}" <<<"$output") == "$ranks" ]]
    done
done

cargo xtask guest --test "${window[@]}" --test ranks -- mpi::puts_and_gets
