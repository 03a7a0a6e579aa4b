cargo xtask gpu
# gpu-check can be copied to a machine with glibc 2.17.
needs=$(objdump -T "${CARGO_TARGET_DIR:-target}/gpu/gpu-check" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1)
printf '%s\n' "$needs" GLIBC_2.17 | sort -V --check
