# Each of these asserts what it prints.
for example in subscribe allocator third_party; do
    timeout 600 cargo run --locked --quiet --example "$example"
done
