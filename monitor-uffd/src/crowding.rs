//! Keeps watches from using up `vm.max_map_count`.
//!
//! A new mapping does not merge with a watched neighbour, and, once it has been written to, never
//! will. So each watch can cost the process two mappings, and at the limit its `mmap` would fail.
//! Counting mappings is slow, so one count pays for as many watches as could not matter.

use monitor_core::Unwatchable;
use mrcache_process::{for_each_mapping, read_file};
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

const DEFAULT_LIMIT: isize = 65530;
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
        let mut buffer = [0; 32];
        let limit = read_file(c"/proc/sys/vm/max_map_count", &mut buffer);
        let limit = limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_LIMIT);
        let mut room = limit - limit / 8;
        // A list that is cut short errs towards watching, which is never stale.
        let _ = for_each_mapping(|_| {
            room -= 1;
            ControlFlow::Continue(())
        });
        self.is_crowded.store(room <= 0, Relaxed);
        self.watches_until_count.store((room / 2).max(limit / 32), Relaxed);
    }
}
