//! The cache and its handles as their user sees them, generic over the registrar.
#![allow(unsafe_code)]

mod cache;
mod handle;

pub use cache::{Attempt, Cache};
pub use handle::Handle;
