//! mrcache in one process with the packaged UCX, Open MPI and libfabric, and with itself.
//!
//! The ignored tests need the guest: see `.ci/checks/70-peers.sh`.

#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]
#![allow(clippy::undocumented_unsafe_blocks, reason = "C calls on the tests' own memory")]

mod caches;
mod feeding;
mod listening;
mod naming;
mod plugin;
mod table;
mod ways;
