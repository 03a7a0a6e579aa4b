# The GPU scenarios and the other platforms have checks of their own.
cargo xtask matrix host table features
# Emulation is slow: the default, which uses both monitors, and the control.
cargo xtask matrix guest --monitors default,no-hooks,manual
cargo xtask matrix guest --kernel 5.10 --monitors default,manual
cargo xtask guest --kernel 5.10 --test --locked -p conformance --test old_kernel
cargo xtask soak --seconds 15
