# Each of these asserts what it prints.
for example in subscribe allocator third_party; do
    timeout 600 cargo run --locked --quiet --example "$example"
done

# With UCX preloaded, mrcache-info names it as a patcher, and the monitor that listens to it starts.
cargo build --locked --quiet -p mrcache-info
report=$(LD_PRELOAD="$TOOLS/ucx/lib/libucs.so.0" "${CARGO_TARGET_DIR:-target}/debug/mrcache-info" monitors=ucx)
grep '^  UCX .*libucm.* munmap' <<<"$report"
grep 'cached, under ucx$' <<<"$report"
