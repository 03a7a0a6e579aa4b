//! The cache and its handles as their user sees them, generic over the registrar.

mod acquiring;
mod buffer;
mod cache;
mod classify;
mod freed;
mod handle;
mod owned;
mod pool;

pub use acquiring::Acquiring;
pub use buffer::{Buffer, Spare};
pub use cache::{Attempt, Cache};
pub use classify::classify;
pub use freed::reclaim_freed;
pub use handle::Handle;
pub use owned::{Owned, Refused};
pub use pool::Pool;
