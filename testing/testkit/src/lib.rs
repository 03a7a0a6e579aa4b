#![doc = include_str!("../README.md")]

mod cc;
mod heap;
mod loader;
mod memory;
mod process;
mod seccomp;
mod watchdog;

pub use cc::{cc, scratch_dir, workspace_root};
pub use heap::{FailingHeap, with_each_allocation_failing, with_memory};
pub use loader::beside_a_slow_load;
pub use memory::{Pages, page_size};
pub use process::{
    drop_privileges, eventually, in_fork, isolated, isolated_with, run, skip, skip_without_gpu,
};
pub use seccomp::{deny, deny_with_bits};
