# libfabric's verbs provider, on Soft-RoCE. The first line builds its plug-in, which is slow to do there.
cargo test --locked -p mrcache-peers --test coexistence -- libfabric
cargo xtask guest --test --locked -p mrcache-peers --test coexistence -- --ignored
