//! Being a guest in someone else's process: its loader, its threads and its exit.

pub(crate) mod arena;
pub(crate) mod caller;
pub(crate) mod cleanups;
mod glibc;
pub(crate) mod jumps;
pub(crate) mod library;
pub(crate) mod panic;
pub(crate) mod resident;
pub(crate) mod rings;
pub(crate) mod stack;
mod switch;
pub(crate) mod thread;
