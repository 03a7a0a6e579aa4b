//! The ways of reading a peer's memory that come with this crate.

pub(crate) mod process;
#[cfg(feature = "verbs")]
pub(crate) mod verbs;
