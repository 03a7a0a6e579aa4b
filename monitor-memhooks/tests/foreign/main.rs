//! The hooks in a program that has system calls of its own, and data that looks like them.

#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]
#![expect(clippy::undocumented_unsafe_blocks, reason = "calls into the tests' own assembly")]

mod own_calls;
