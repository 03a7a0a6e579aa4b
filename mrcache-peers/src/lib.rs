#![doc = include_str!("../README.md")]

#[deny(unsafe_code)]
mod fed;
mod libfabric;
mod library;
mod patchers;
mod ucx;

pub use libfabric::feed_libfabric;
pub use patchers::{Patcher, PatcherKind, patchers};
pub use ucx::feed_ucx;

/// For the launcher, which never loads a peer itself. Not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::libfabric::feed_loaded_libfabric;
    pub use crate::ucx::{check_hooks, feed_loaded_ucx};
}
