cargo xtask api
