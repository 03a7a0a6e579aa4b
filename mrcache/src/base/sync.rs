//! The atomics and the sizes of the lock-free structures. The model checker supplies its own
//! copy of this module, with small sizes.

pub(crate) use mrcache_process::{fence_after_rmw, is_generation_at_rest, step};
pub(crate) use std::sync::atomic::{
    AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence,
};

/// The table knows granules of 4 KiB, whatever the size of a page. A leaf, like a bucket of a
/// branch, stands for 64 KiB, and a bucket of the root for 32 MiB.
pub(crate) const GRANULE_BITS: u32 = 12;
pub(crate) const LEAF_BITS: u32 = 4;
pub(crate) const BRANCH_BITS: u32 = 9;
pub(crate) const ROOT_BITS: u32 = 14;
/// An entry with a tag joins no chain that has this many items.
pub(crate) const LONG_CHAIN: usize = 4;
/// The hints of a tag can start at 512 places.
pub(crate) const TAG_BITS: u32 = 9;

/// A cache has seats for about two thousand threads.
pub(crate) const SEAT_BITS: u32 = 11;
/// A thread that finds this many seats in a row taken holds its entries by count.
pub(crate) const PROBES: usize = 8;
/// The slots in a thread's first ring, which fill 128 bytes.
pub(crate) const FIRST_RING: usize = 16;
/// For how many entries at once a thread can count its own canonical holds.
pub(crate) const OWN_COUNTS: usize = 1024;
/// A seat is put to sleep once this many scans in a row have found that it had no hit.
pub(crate) const IDLE_SCANS: u32 = 4;
/// For how many hits an entry is sampled. At most 15.
pub(crate) const SAMPLES: u64 = 15;

/// A plain store that may race with a swap. The model checker needs its own form of that.
#[inline(always)]
pub(crate) fn store_beside_swap(word: &AtomicUsize, value: usize) {
    word.store(value, std::sync::atomic::Ordering::Release);
}
