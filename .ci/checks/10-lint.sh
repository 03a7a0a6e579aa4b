cargo fmt --all --check
# `cargo fmt` does not find the modules that are declared inside `cfg_select!`.
find monitor-memhooks/src -name '*.rs' -exec rustfmt --edition 2024 --check {} +
cargo clippy --locked --workspace --all-targets -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps
cargo clippy --locked -p mrcache-bench --features gpu -- -D warnings
