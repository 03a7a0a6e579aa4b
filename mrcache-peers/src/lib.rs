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

/// Feeding the copies of a peer that a program has loaded by itself, as the launcher does. This is
/// not a stable interface.
#[doc(hidden)]
pub mod loaded {
    pub use crate::libfabric::{
        Libfabric, catch_up_libfabric, feed_libfabric_copy, refuse_if_monitor_is_chosen,
    };
    pub use crate::ucx::{check_hooks, feed_ucx_copy, ucx_blind_spot};
}
