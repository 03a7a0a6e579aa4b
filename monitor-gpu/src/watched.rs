//! The allocations, and the single mappings, whose end must be reported.
//!
//! An event is published under the lock (which publishing never wants), so that it cannot come
//! after the address's next owner is watched, and retire that one's entries for nothing.
//! No driver is called under the lock. It is `std`'s, because a fork can come while it is contended.

use monitor_core::{AddrRange, Allocation, Cause, Event, notify};
use mrcache_process::heap::NoMemory;
use mrcache_process::lock;
use std::sync::Mutex;

/// A set smaller than this is not worth sweeping for its size alone.
const SMALL: usize = 64;

#[derive(Default)]
pub(crate) struct Watched(Mutex<Set>);

#[derive(Default)]
struct Set {
    /// No two overlap. Not a `BTreeMap`, which aborts if it cannot grow.
    by_start: Vec<Allocation>,
    len_after_sweep: usize,
}

impl Watched {
    pub(crate) fn contains(&self, allocation: &Allocation) -> bool {
        lock(&self.0).position(allocation).is_some()
    }

    /// The allocation or the mapping that was at `addr` when it was last asked about.
    #[inline]
    pub(crate) fn containing(&self, addr: usize) -> Option<Allocation> {
        lock(&self.0).last_below(addr.saturating_add(1)).filter(|it| addr < it.range.end())
    }

    /// Adds an allocation, and reports those whose place it has taken.
    pub(crate) fn insert(&self, allocation: &Allocation) -> Result<(), NoMemory> {
        let mut set = lock(&self.0);
        while let Some(old) = set.last_below(allocation.range.end())
            && old.range.overlaps(allocation.range)
        {
            if old == *allocation {
                return Ok(());
            }
            set.report_gone(&old);
        }
        set.by_start.try_reserve(1)?;
        let at = set.count_below(allocation.range.start());
        set.by_start.insert(at, *allocation);
        Ok(())
    }

    /// Reports an allocation, watched or not, and forgets it.
    pub(crate) fn report_gone(&self, allocation: &Allocation) {
        lock(&self.0).report_gone(allocation);
    }

    /// Whether the set has doubled since the last sweep. Sweeping then bounds it by twice the
    /// peak of live allocations, at a constant cost for each, even if nothing else sweeps.
    pub(crate) fn is_due(&self) -> bool {
        let set = lock(&self.0);
        set.by_start.len() >= SMALL.max(2 * set.len_after_sweep)
    }

    /// Reports and forgets the allocations in `range` that have gone. Says whether there were any.
    pub(crate) fn sweep(&self, range: AddrRange, has_gone: impl Fn(&Allocation) -> bool) -> bool {
        // From the top down, so that forgetting many moves few.
        let next = |limit| lock(&self.0).last_below(limit).filter(|it| it.range.overlaps(range));
        let (mut limit, mut found) = (range.end(), false);
        while let Some(allocation) = next(limit) {
            limit = allocation.range.start();
            if has_gone(&allocation) {
                found = true;
                let mut set = lock(&self.0);
                if set.position(&allocation).is_some() {
                    set.report_gone(&allocation);
                }
            }
        }
        if range == AddrRange::ALL {
            let mut set = lock(&self.0);
            set.len_after_sweep = set.by_start.len();
        }
        found
    }
}

impl Set {
    /// How many start below `addr`.
    fn count_below(&self, addr: usize) -> usize {
        self.by_start.partition_point(|allocation| allocation.range.start() < addr)
    }

    fn last_below(&self, addr: usize) -> Option<Allocation> {
        self.by_start[..self.count_below(addr)].last().copied()
    }

    fn position(&self, allocation: &Allocation) -> Option<usize> {
        let at = self.count_below(allocation.range.start());
        (self.by_start.get(at) == Some(allocation)).then_some(at)
    }

    fn report_gone(&mut self, allocation: &Allocation) {
        if let Some(at) = self.position(allocation) {
            self.by_start.remove(at);
        }
        notify(Event::new(allocation.range, Cause::Freed));
    }
}
