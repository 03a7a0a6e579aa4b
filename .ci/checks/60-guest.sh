# Real RDMA traffic, on Soft-RoCE.
cargo xtask guest --test --locked -p verbs-reg -p mrcache-rc -- --ignored

# The programs check what arrives. The last status shows that a failure in the guest reaches us.
cargo build --locked --example rendezvous
status=0
cargo xtask guest -- sh -ec "
    ${CARGO_TARGET_DIR:-target}/debug/examples/rendezvous --device rxe0 --max-size 262144 --messages 10
    exit 42" || status=$?
[[ $status == 42 ]]

export LIBCLANG_PATH=/usr/lib/llvm-14/lib
cargo clippy --locked -p verbs-reg --features link --all-targets -- -D warnings
cargo xtask guest --test --locked -p verbs-reg --features link -- calls:: device_memory:: lifetime::
