//! Where a cache's entries live. A store is never freed, because the release of a handle may
//! look at it at any time; the next cache to open takes it over, with its pools.
//!
//! [`Store::invalidate`] and the subscriber are on the event path: they only record.

use crate::base::pool;
use crate::engine::backend::Lease;
use crate::engine::ledger::{Ledger, Limits};
use crate::engine::process::Process;
use crate::engine::seats::{ExitHook, Seats};
use crate::index::Index;
use crate::index::hold::{Block, Hold};
use crate::{Access, Counters};
use monitor_core::internal::{
    Bell, Readers, fence_after_rmw, generation, is_generation, is_generation_at_rest,
};
use monitor_core::{AddrRange, Event, InlineSubscriber, page_size};
use std::hint::cold_path;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

#[repr(C)]
pub(crate) struct Store {
    pub(crate) seats: Seats,
    pub(crate) generation: u64,
    pub(crate) process: &'static Process,
    pub(crate) older: AtomicPtr<Store>,
    pub(crate) index: Index,

    /// Whether a cache, or a handle that has outlived one, is using the store.
    pub(crate) taken: AtomicBool,
    /// Without a background thread, whoever releases a retired entry reclaims it.
    pub(crate) has_background: AtomicBool,
    /// Wakes the background thread for work.
    pub(crate) bell: Bell,
    /// Wakes it from a rest.
    pub(crate) stop_bell: Bell,
    /// How many background threads have been told to stop.
    pub(crate) stops: AtomicU64,
    /// The threads that are reclaiming.
    pub(crate) passes: Readers,
    /// Hits by threads that have no block.
    pub(crate) stray_hits: AtomicU64,
    invalidations: AtomicU64,
    pub(crate) registering: AtomicU64,
    /// Counts the events on everything. A monitor that stops sends one, which voids its watches.
    pub(crate) upheavals: AtomicU64,
    /// Never held while calling the allocator, a registrar, a monitor or `tracing`.
    ledger: Mutex<Ledger>,
}

impl Store {
    /// A store that the caller has taken. Most of its pages are never touched.
    pub(crate) fn new(process: &'static Process) -> io::Result<&'static Self> {
        let store = pool::map(size_of::<Self>().next_multiple_of(page_size()))? as *mut Self;
        // SAFETY: the mapping is ours for good. The other fields are atomics, which start at zero.
        unsafe {
            (&raw mut (*store).generation).write(generation());
            (&raw mut (*store).process).write(process);
            (&raw mut (*store).taken).write(true.into());
            (&raw mut (*store).ledger).write(Mutex::default());
            Ok(&*store)
        }
    }

    /// `false` in a forked child, which must leave the store alone.
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        is_generation(self.generation)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a cache's use of a store that the caller has taken.
    pub(crate) fn open(&self, backend: Lease, limits: Limits) {
        self.invalidations.store(0, Relaxed);
        self.registering.store(0, Relaxed);
        self.stray_hits.store(self.index.blocks.hits().wrapping_neg(), Relaxed);
        let mut ledger = self.lock();
        (ledger.backend, ledger.limits) = (Some(backend), limits);
        (ledger.counters, ledger.closing, ledger.closed) = (Counters::default(), false, false);
    }

    /// This thread's block. It gets one on its first request, if there is one to be had.
    #[inline]
    pub(crate) fn block(&self, exit: ExitHook) -> Option<&'static Block> {
        let blocks = &self.index.blocks;
        let new_block = || {
            let mut ledger = self.lock();
            ledger.blocks.make().ok().inspect(|block| blocks.add(block))
        };
        self.seats.find().or_else(|| self.seats.take(exit, || blocks.adopt().or_else(new_block)))
    }

    /// The usual hit: one entry at the address, and the thread's next slot free. It calls
    /// nothing, and writes only to the thread's own block. It may fail with a hold in hand.
    #[inline(always)]
    pub(crate) fn quick_hit(
        &self,
        start: usize,
        len: usize,
        access: Access,
    ) -> Result<Hold, Option<Hold>> {
        match self.seats.first_choice() {
            Some(block) if is_generation_at_rest(self.generation) => {
                self.index.hold_first(block, start, len, access)
            }
            _ => {
                cold_path();
                Err(None)
            }
        }
    }

    /// The caller is one of the event path's readers.
    #[inline(always)]
    pub(crate) fn invalidate(&self, range: AddrRange) {
        if !self.index.is_clear(range) {
            self.retire_all(range);
        }
    }

    #[inline(never)]
    fn retire_all(&self, range: AddrRange) {
        if range == AddrRange::ALL {
            // Either a miss sees the count move, or the walk finds its placeholder.
            self.upheavals.fetch_add(1, SeqCst);
            fence_after_rmw();
        }
        let retired = self.index.invalidate(range);
        if retired > 0 {
            self.invalidations.fetch_add(retired, SeqCst);
            self.bell.ring();
        }
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut counters = self.lock().counters;
        counters.hits = self.index.blocks.hits().wrapping_add(self.stray_hits.load(Relaxed));
        counters.invalidations = self.invalidations.load(Relaxed);
        counters.registering = std::time::Duration::from_nanos(self.registering.load(Relaxed));
        counters
    }
}

pub(crate) struct Subscriber(pub(crate) &'static Store);

// SAFETY: invalidating only reads the table and exchanges atomics, and the bell never waits.
unsafe impl InlineSubscriber for Subscriber {
    fn on_event(&self, event: Event) {
        if self.0.is_ours() {
            self.0.invalidate(event.range());
        }
    }
}
