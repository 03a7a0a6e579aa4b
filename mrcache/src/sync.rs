//! The atomics and the sizes of the lock-free structures. The model checker supplies its own
//! copy of this module, with small sizes.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};

/// A table leaf has one slot for each 4 KiB, whatever the size of a page.
pub(crate) const GRANULE_BITS: u32 = 12;
pub(crate) const FANOUT_BITS: u32 = 9;
pub(crate) const LEVELS: u32 = 3;
/// Each slot of the root stands for 1 GiB.
pub(crate) const ROOT_FANOUT: usize = 4096;

/// The handles that one thread can have out before it falls back on counts.
pub(crate) const SLOTS: usize = 32;
/// How many of a thread's latest hits an eviction can learn of.
pub(crate) const RECENT: usize = 256;
