cargo xtask gpu
