//! The atomics and the sizes of the lock-free structures. The model checker supplies its own
//! copy of this module, with small sizes.

pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, fence};

/// A table leaf has one slot for each 4 KiB, whatever the size of a page.
pub(crate) const GRANULE_BITS: u32 = 12;
pub(crate) const FANOUT_BITS: u32 = 9;
pub(crate) const LEVELS: u32 = 4;

/// The handles that one thread can have out before it falls back on counts.
pub(crate) const SLOTS: usize = 32;
/// Entries beyond this many share their marks of recent use.
pub(crate) const MARKS: usize = 16384;
/// Threads beyond this many, alive at once, use counts.
pub(crate) const THREADS: usize = 2048;
