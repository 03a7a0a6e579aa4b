# The GPU scenarios and the other platforms have checks of their own.
cargo xtask matrix host table features
# Emulation is slow: each monitor alone, and the control.
cargo xtask matrix guest --monitors memhooks,uffd,manual
cargo xtask soak --seconds 15
