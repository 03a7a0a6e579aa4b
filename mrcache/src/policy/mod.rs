//! The half of a cache that is under its lock: what is kept, what it costs, what goes next, and
//! what is waiting for the registrar.
//!
//! Nothing here uses the heap, calls a monitor or waits for a registrar. The calls to a registrar
//! are handed out, to be made once the lock has been let go. Two steps can take milliseconds: the
//! barrier of a scan, and [`CacheState::collect_abandoned`].

mod admit;
mod backlog;
mod budget;
mod calls;
mod evict;
mod ghosts;
mod in_use;
mod merge;
mod queue;
mod replacement;
mod retire;

pub(crate) use admit::Conflict;
pub(crate) use budget::{Limits, Need, Victims};
pub(crate) use calls::{AnyRegistrar, Pending, Task};
pub(crate) use merge::{Plan, longest_to_wait_for};

use crate::base::arena::{Arena, FreeList};
use crate::config::Config;
use crate::index::{Entry, Index, Queued, Scanner, Writer};
use crate::record::{QueueName, StoreId};
use crate::terms::Counters;
use backlog::Backlog;
use budget::Budget;
use queue::Queue;
use replacement::Replacement;
use std::sync::Arc;
use std::time::Duration;

/// Who deregisters what nobody is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reclaimer {
    /// The background thread.
    Background,
    /// The cache's callers, as they come by.
    Callers,
    /// The cache is closing or has gone, so each release sees to its own entry.
    Closed,
}

/// All that is under a cache's lock. `admit` has its part in a miss, `merge` decides what a miss
/// registers, `evict` keeps it within its limits, and `retire` sees entries out.
pub(crate) struct CacheState {
    id: StoreId,
    index: &'static Index,
    writer: Writer,
    pub(crate) scanner: Scanner,
    free_entries: FreeList<Entry>,
    records: Arena,
    registrar: Option<Arc<dyn AnyRegistrar>>,
    /// `registrations` counts the entries that are not on the free list. The seats count the hits.
    pub(crate) counters: Counters,
    /// How many entries in the table need their monitors swept.
    to_sweep: usize,

    rights_nest: bool,
    has_exact_ranges: bool,
    /// The length of the largest registration.
    largest: usize,
    /// How many walks of the table merging has made.
    walks: u64,

    pub(crate) budget: Budget,
    /// The charged live entries in host memory, and those on devices.
    eviction_order: [Replacement; 2],
    /// The charged live entries that are kept beyond the limit on bytes.
    in_use: Queue,
    /// Held entries that will not report their release.
    polled: Queue,
    eviction_steps: u64,
    /// How many evictions must come before another barrier is due.
    barrier_debt: u64,

    /// Retired entries that are still in the table.
    queued: Queued,
    pub(crate) backlog: Backlog,
    pub(crate) reclaimer: Reclaimer,
    /// Some tasks have been left, as by a callback that was too deep. The outermost call runs them.
    pub(crate) has_deferred_tasks: bool,
    /// A release has taken the cache beyond a limit, and has left the background thread to see to it.
    pub(crate) must_trim: bool,
    /// The epoch of the last look for what a jump out of an event has left behind.
    pub(crate) recovered_epoch: u64,

    /// What other caches have asked this one to unpin.
    pub(crate) demand: Option<Need>,
    /// Until this time other caches do not wait for a demand that they could do without.
    pub(crate) slow_until: Duration,
    /// The cache and its background thread, for as long as each is there.
    pub(crate) users: usize,
}

impl CacheState {
    pub(crate) fn new(id: StoreId, index: &'static Index) -> Self {
        Self {
            id,
            index,
            writer: Writer::default(),
            scanner: Scanner::new(index.seats(), id.generation),
            free_entries: FreeList::default(),
            records: Arena::default(),
            registrar: None,
            counters: Counters::default(),
            to_sweep: 0,
            rights_nest: false,
            has_exact_ranges: false,
            largest: usize::MAX,
            walks: 0,
            budget: Budget::default(),
            eviction_order: Default::default(),
            in_use: Queue::new(QueueName::InUse),
            polled: Queue::new(QueueName::Polled),
            eviction_steps: 0,
            barrier_debt: 0,
            queued: Queued::default(),
            backlog: Backlog::default(),
            reclaimer: Reclaimer::Closed,
            has_deferred_tasks: false,
            must_trim: false,
            recovered_epoch: 0,
            demand: None,
            slow_until: Duration::ZERO,
            users: 0,
        }
    }

    /// Starts a cache's use of a state that has no entry. The cache is its first user.
    pub(crate) fn open(
        &mut self,
        registrar: Arc<dyn AnyRegistrar>,
        config: &Config,
        limits: Limits,
    ) {
        self.registrar = Some(registrar);
        (self.rights_nest, self.largest) = (config.rights_nest(), config.declared().largest());
        self.has_exact_ranges = config.declared().has_exact_ranges();
        (self.budget, self.eviction_order) = (Budget::new(limits), Default::default());
        (self.eviction_steps, self.barrier_debt) = (0, 0);
        (self.reclaimer, self.users) = (Reclaimer::Callers, 1);
        (self.demand, self.slow_until) = (None, Duration::ZERO);
        self.counters = Counters::default();
        self.counters.hits = self.scanner.hits().wrapping_neg();
    }

    /// Gives the registrar up, if neither a user nor an entry is left.
    #[inline]
    pub(crate) fn close(&mut self) -> Option<Arc<dyn AnyRegistrar>> {
        self.registrar.take_if(|_| self.users == 0 && self.counters.registrations == 0)
    }

    pub(crate) fn needs_sweeps(&self) -> bool {
        self.to_sweep > 0
    }

    /// Takes an entry out of the table and out of the order of eviction.
    #[inline]
    fn unlist(&mut self, entry: &'static Entry) {
        self.writer.remove(self.index.table(), entry);
        self.leave_queues(entry);
        self.to_sweep -= usize::from(entry.record().check.get().needs_sweeps());
    }

    #[inline]
    fn count_unpinned(&mut self, entry: &Entry) {
        self.counters.pinned_bytes = self.counters.pinned_bytes.wrapping_sub(entry.len() as u64);
    }

    /// Takes back an entry that has no key, is out of the table, and that nobody else has.
    #[inline]
    fn free(&mut self, entry: &'static Entry) {
        self.scanner.entry_ends(entry);
        entry.life().end();
        self.free_entries.give(entry);
        self.counters.registrations -= 1;
    }
}

/// Which of the two orders of eviction an entry belongs to.
#[inline]
fn order_of(entry: &Entry) -> usize {
    usize::from(entry.record().charge.is_on_device.get())
}
