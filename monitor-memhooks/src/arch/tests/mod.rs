//! Tests of what each processor's module provides. They run on that processor, or its emulator.

#![expect(clippy::undocumented_unsafe_blocks, reason = "calls into the tests' own assembly")]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "powerpc64", path = "ppc64le.rs")]
mod native;
mod objdump;
mod registers;
mod sites;
