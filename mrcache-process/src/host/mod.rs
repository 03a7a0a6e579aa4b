//! Being a guest in someone else's process: its loader, its threads and its exit.

mod bare_clone;
pub(crate) mod cleanups;
mod glibc;
pub(crate) mod jumps;
pub(crate) mod library;
pub(crate) mod loader_lock;
pub(crate) mod panic;
pub(crate) mod renewal;
pub(crate) mod resident;
pub(crate) mod rings;
pub(crate) mod stack;
mod switch;
pub(crate) mod thread;
pub(crate) mod thread_key;
