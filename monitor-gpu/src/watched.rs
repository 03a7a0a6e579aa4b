//! The allocations whose end must be reported.
//!
//! An event is published under the lock (which publishing never wants), so that it cannot come
//! after the address's next owner is watched, and retire that one's entries for nothing.
//! No driver is called under the lock.

use monitor_core::{Allocation, Cause, Event, notify};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A set smaller than this is not worth sweeping for its size alone.
const SMALL: usize = 64;

#[derive(Default)]
pub(crate) struct Watched(Mutex<Set>);

#[derive(Default)]
struct Set {
    /// No two overlap.
    by_start: BTreeMap<usize, Allocation>,
    len_after_sweep: usize,
}

impl Watched {
    fn lock(&self) -> MutexGuard<'_, Set> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn contains(&self, allocation: &Allocation) -> bool {
        self.lock().contains(allocation)
    }

    /// Adds an allocation, and reports those whose place it has taken.
    pub(crate) fn insert(&self, allocation: &Allocation) {
        let mut set = self.lock();
        while let Some((_, &old)) = set.by_start.range(..allocation.range.end()).next_back()
            && old.range.overlaps(allocation.range)
            && old != *allocation
        {
            set.report_gone(&old);
        }
        set.by_start.insert(allocation.range.start(), *allocation);
    }

    /// Reports an allocation, watched or not, and forgets it.
    pub(crate) fn report_gone(&self, allocation: &Allocation) {
        self.lock().report_gone(allocation);
    }

    /// Whether the set has doubled since the last sweep. Sweeping then bounds it by twice the
    /// peak of live allocations, at a constant cost for each, even if nothing else sweeps.
    pub(crate) fn is_due(&self) -> bool {
        let set = self.lock();
        set.by_start.len() >= SMALL.max(2 * set.len_after_sweep)
    }

    /// Reports and forgets the allocations that have gone.
    pub(crate) fn sweep(&self, has_gone: impl Fn(&Allocation) -> bool) {
        let after = |from| self.lock().by_start.range(from..).next().map(|(_, next)| *next);
        let mut from = 0;
        while let Some(allocation) = after(from) {
            from = allocation.range.start() + 1;
            if has_gone(&allocation) {
                let mut set = self.lock();
                if set.contains(&allocation) {
                    set.report_gone(&allocation);
                }
            }
        }
        let mut set = self.lock();
        set.len_after_sweep = set.by_start.len();
    }
}

impl Set {
    fn contains(&self, allocation: &Allocation) -> bool {
        self.by_start.get(&allocation.range.start()) == Some(allocation)
    }

    fn report_gone(&mut self, allocation: &Allocation) {
        if self.contains(allocation) {
            self.by_start.remove(&allocation.range.start());
        }
        notify(Event::new(allocation.range, Cause::Freed));
    }
}
