//! The plain values that every layer and every user speaks in.

mod access;
mod error;

pub use access::Access;
pub(crate) use access::AccessSet;
pub use error::{Error, ErrorKind};
pub use mrcache_report::Counters;
pub use mrcache_watch::{Uncached, UncachedReason};
