//! The table of attached regions, which its owner writes and its peers read with no lock.
//!
//! A read's bytes arrive in any order, so nothing is trusted for its position. The header and
//! each slot carry their own checksum, and the header also has the sum of the slots' checksums.
//!
//! - A sound header that equals the copy's proves the copy current.
//! - Slots that add up to a sound header's sum are that generation's, whenever they were read.
//! - A region never moves. If it is attached throughout a lookup, its slot cannot be torn; and an
//!   intact slot was attached at some moment of the lookup. So the intact slots of a torn table
//!   still answer the one lookup that read them, and a busy target cannot starve its readers.
#![deny(unsafe_code)]

mod layout;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use layout::Region;
pub(crate) use reader::{Lookup, Snapshot};
pub(crate) use writer::{Table, Writer};
