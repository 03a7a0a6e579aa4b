#![doc = include_str!("../README.md")]

mod libfabric;
mod library;
mod patchers;
mod ucx;

pub use libfabric::feed_libfabric;
pub use patchers::{Patcher, PatcherKind, patchers};
pub use ucx::feed_ucx;
