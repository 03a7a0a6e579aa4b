//! What a cache does: hits, misses, making room and deregistering.
#![allow(unsafe_code)]

pub(crate) mod backend;
mod background;
pub(crate) mod details;
mod evict;
pub(crate) mod instance;
mod ledger;
mod merge;
mod miss;
mod nesting;
mod options;
pub(crate) mod process;
pub(crate) mod reclaim;
mod seats;
pub(crate) mod store;

pub use options::AcquireOptions;
