//! The atomics and the sizes of the lock-free structures. The model checker supplies its own
//! copy of this module, with small sizes.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};

/// A slot of the table stands for 4 KiB in a leaf, whatever the size of a page, for 64 KiB in a
/// branch and for 32 MiB in the root.
pub(crate) const GRANULE_BITS: u32 = 12;
pub(crate) const LEAF_BITS: u32 = 4;
pub(crate) const BRANCH_BITS: u32 = 9;
pub(crate) const ROOT_BITS: u32 = 14;

/// The handles that one thread can have out before it falls back on counts.
pub(crate) const SLOTS: usize = 32;
/// How many of a thread's latest hits an eviction can learn of.
pub(crate) const RECENT: usize = 256;
