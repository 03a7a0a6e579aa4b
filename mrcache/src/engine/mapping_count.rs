//! Keeping idle entries from using up the mappings that the process may have.
//!
//! A registration can split the mapping that it lies in, as each does after `ibv_fork_init` on an
//! old kernel. No registrar can promise that it never will, so the cache counts the process's
//! mappings now and then. Once its entries may account for as many as are left, and it has seen a
//! registration add one, it keeps no more entries than it has.

use super::store::Store;
use crate::terms::Counters;
use mrcache_process::{count_mappings, mapping_limit};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// A cache with fewer registrations than this counts nothing, and none counts more often.
const FEWEST: u64 = 256;
/// One registration adds at most this many mappings, one at each of its ends.
const SPLITS: usize = 2;
/// Between two counts a cache can take at most one part in this many of the mappings that are left.
const STRIDE: usize = 4;

#[derive(Default)]
pub(super) struct MappingCount {
    /// The count of misses at which the next one is due.
    due_at: AtomicU64,
    /// What the first one found, or 0.
    first: AtomicUsize,
}

impl MappingCount {
    #[inline]
    pub(super) fn is_due(&self, counters: &Counters) -> bool {
        counters.registrations >= FEWEST && counters.misses >= self.due_at.load(Relaxed)
    }

    /// Counts the mappings before a registration. The caller has no lock.
    #[cold]
    pub(super) fn before(&self) -> Option<usize> {
        // Other threads need not count as well. Without `/proc`, nobody tries again.
        (self.due_at.swap(u64::MAX, Relaxed) != u64::MAX).then(count_mappings)?.ok()
    }

    /// If the mappings were short, this counts them again, and lowers the store's limit if the
    /// registration has added any.
    #[cold]
    pub(super) fn after(&self, store: &'static Store, count: usize) {
        let first = self.first.compare_exchange(0, count, Relaxed, Relaxed).err().unwrap_or(count);
        let (counters, left) = (store.lock().counters, mapping_limit().saturating_sub(count));
        let registrations = counters.registrations as usize;
        let is_short = count.saturating_sub(first).min(registrations * SPLITS) >= left;
        if is_short && count_mappings().is_ok_and(|after| after > count) {
            store.lock().budget.lower_entries(registrations);
            mrcache_log::info!(
                registrations,
                "the process is short of mappings, so no more entries are kept"
            );
        } else {
            let misses = FEWEST.max((left / STRIDE / SPLITS) as u64);
            self.due_at.store(counters.misses + misses, Relaxed);
        }
    }
}
