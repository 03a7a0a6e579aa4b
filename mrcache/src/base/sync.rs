//! The atomics and the sizes of the lock-free structures. The model checker supplies its own
//! copy of this module, with small sizes.

pub(crate) use monitor_core::internal::fence_after_rmw;
pub(crate) use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence,
};

/// The table knows granules of 4 KiB, whatever the size of a page. A leaf, like a slot of a
/// branch, stands for 64 KiB, and a slot of the root for 32 MiB.
pub(crate) const GRANULE_BITS: u32 = 12;
pub(crate) const LEAF_BITS: u32 = 4;
pub(crate) const BRANCH_BITS: u32 = 9;
pub(crate) const ROOT_BITS: u32 = 14;

/// The handles that one thread can have out before it falls back on counts.
pub(crate) const SLOTS: usize = 32;
/// How many of a thread's latest hits an eviction can learn of.
pub(crate) const RECENT: usize = 256;
