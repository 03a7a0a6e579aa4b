mrcache-c/generate-header.sh --check
cargo xtask consumers
