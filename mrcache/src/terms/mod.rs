//! The plain values that every layer and every user speaks in.

mod access;
mod counters;
mod error;
mod uncached;

pub use access::Access;
pub(crate) use access::AccessSet;
pub use counters::Counters;
pub use error::{Error, ErrorKind};
pub use uncached::{Uncached, UncachedReason};
