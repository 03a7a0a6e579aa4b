//! The cache and its handles as their user sees them, generic over the registrar.
#![allow(unsafe_code)]

mod cache;
mod freed;
mod handle;

pub use cache::{Attempt, Cache};
pub use freed::reclaim_freed;
pub use handle::Handle;
