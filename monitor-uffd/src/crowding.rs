//! Keeps watches from using up `vm.max_map_count`.
//!
//! A new mapping does not merge with a watched neighbour, and, once it has been written to, never
//! will. So each watch can cost the process two mappings, and at the limit its `mmap` would fail.
//! Counting mappings is slow, so one count pays for as many watches as could not matter.

use monitor_core::Unwatchable;
use mrcache_process::{count_mappings, mapping_limit};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

const CROWDED: Unwatchable =
    Unwatchable::new("the process is close to its limit of mappings: raise vm.max_map_count");

#[derive(Default)]
pub(crate) struct Crowding {
    watches_until_count: AtomicIsize,
    is_crowded: AtomicBool,
}

impl Crowding {
    /// Whether there is room for one more watch.
    pub(crate) fn admit(&self) -> Result<(), Unwatchable> {
        // Only the thread that takes the last one counts; the others go by the previous count.
        if self.watches_until_count.fetch_sub(1, Relaxed) == 0 {
            self.count();
        }
        if self.is_crowded.load(Relaxed) { Err(CROWDED) } else { Ok(()) }
    }

    #[cold]
    fn count(&self) {
        let limit = mapping_limit();
        // A list that cannot be read errs towards watching, which is never stale.
        let room = (limit - limit / 8).saturating_sub(count_mappings().unwrap_or(0));
        self.is_crowded.store(room == 0, Relaxed);
        self.watches_until_count.store((room / 2).max(limit / 32) as isize, Relaxed);
    }
}
