# Real RDMA traffic, on Soft-RoCE.
prefix=$PWD/target/scratch/libmrcache
cargo xtask install --debug --libraries-only --prefix "$prefix"
TESTKIT_PREFIX=$prefix cargo xtask guest --test --locked \
    -p verbs-reg -p mrcache-rc -p mrcache-c --test verbs --test connect -- --ignored

# The example checks what arrives. The last status shows that the guest's own reaches us.
cargo build --locked --example rendezvous
status=0
cargo xtask guest -- sh -ec "
    ${CARGO_TARGET_DIR:-target}/debug/examples/rendezvous --device rxe0 --max-size 262144 --messages 10
    exit 42" || status=$?
[[ $status == 42 ]]

export LIBCLANG_PATH=/usr/lib/llvm-14/lib
link=(--locked -p verbs-reg --features link)
cargo clippy "${link[@]}" --all-targets -- -D warnings
cargo test "${link[@]}"
cargo xtask guest --test "${link[@]}" --test verbs -- --ignored lifetime:: device_memory:: every_set_of_rights

# The example on another binding checks what arrives, too.
sideway=(--locked -p examples --features sideway --example sideway_tokio)
cargo clippy "${sideway[@]}" -- -D warnings
cargo build "${sideway[@]}"
cargo xtask guest -- "${CARGO_TARGET_DIR:-target}/debug/examples/sideway_tokio"
