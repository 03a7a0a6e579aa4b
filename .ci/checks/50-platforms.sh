cargo xtask platforms
