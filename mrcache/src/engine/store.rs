//! Where a cache's entries live. A store is never freed, because the release of a handle may
//! look at it at any time; the next cache to open takes it over, with its free lists.
//!
//! [`Store::invalidate`] and the subscriber are on the event path: they only record.

use super::shared::Shared;
use crate::base::arena::Arena;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::time::now;
use crate::config::Config;
use crate::index::{Entry, Index};
use crate::policy::{AnyRegistrar, CacheState, Limits};
use crate::record::StoreId;
use crate::terms::{Counters, Error};
use monitor_core::support::on_event_path;
use monitor_core::{AddrRange, Event, InlineSubscriber};
use mrcache_process::this_thread;
use mrcache_process::{Bell, fence_after_rmw, is_generation};
use std::hint::cold_path;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

/// Hits end an endless sampling once no other has begun for this long.
const ENDLESS_SAMPLING_PAUSE: Duration = Duration::from_millis(200);

/// Hits read the first fields, so those share no cache line with the ones that change.
#[repr(C)]
pub(super) struct Store {
    index: &'static Index,
    id: StoreId,
    shared: &'static Shared,
    older: Link<Store>,
    signals: Signals,
    state: Mutex<CacheState>,
}

#[derive(Default)]
#[repr(align(128))]
struct Signals {
    is_vacant: AtomicBool,
    unpins_at_fork: AtomicBool,
    /// Another cache has left a demand, and there is no background thread to meet it.
    is_in_demand: AtomicBool,
    /// Wakes the background thread for work.
    bell: Bell,
    /// Wakes it from a rest as well.
    alarm: Bell,
    /// The thread pointer of the background thread, or 0.
    background: AtomicUsize,
    /// Hits by threads that have no seat.
    seatless_hits: AtomicU64,
    invalidations: AtomicU64,
    nanoseconds_registering: AtomicU64,
    /// When the latest endless sampling began, in milliseconds.
    endless_sampling_at: AtomicU64,
    /// Counts the events on everything. A monitor that stops sends one, which voids its watches.
    epoch: AtomicU64,
}

impl Linked for Store {
    fn link(&self) -> &Link<Self> {
        &self.older
    }
}

impl Store {
    /// A store that the caller has taken. Most of its pages are never touched.
    pub(super) fn new(id: StoreId, shared: &'static Shared) -> io::Result<&'static Self> {
        let mut arena = Arena::default();
        let index = arena.blank()?;
        let (older, signals) = Default::default();
        let state = Mutex::new(CacheState::new(id, index));
        arena.place(Self { index, id, shared, older, signals, state })
    }

    /// Takes the store for a new cache, if it is vacant.
    pub(super) fn take(&self) -> bool {
        self.signals.is_vacant.swap(false, Acquire)
    }

    /// Starts a cache's use of a store that the caller has taken.
    pub(super) fn open(
        &'static self,
        registrar: Arc<dyn AnyRegistrar>,
        config: &Config,
        limits: Limits,
    ) {
        let Signals { seatless_hits, invalidations, nanoseconds_registering, .. } = &self.signals;
        for count in [seatless_hits, invalidations, nanoseconds_registering] {
            count.store(0, Relaxed);
        }
        let mut state = self.lock();
        state.open(registrar, config, limits);
        self.signals.unpins_at_fork.store(config.unpins_at_fork(), Relaxed);
    }

    pub(super) fn unpins_at_fork(&self) -> bool {
        self.signals.unpins_at_fork.load(Relaxed)
    }

    pub(super) fn set_in_demand(&self, is_in_demand: bool) {
        self.signals.is_in_demand.store(is_in_demand, Relaxed);
    }

    #[inline]
    pub(super) fn is_in_demand(&self) -> bool {
        self.signals.is_in_demand.load(Relaxed)
    }

    pub(super) fn remove_user(&'static self) {
        let mut state = self.lock();
        state.users -= 1;
        state.unlock_or_close();
    }

    #[inline(always)]
    pub(super) fn lock(&'static self) -> Locked {
        Locked { store: self, guard: Some(self.guard()), progress: Progress::default() }
    }

    #[inline]
    fn guard(&'static self) -> MutexGuard<'static, CacheState> {
        mrcache_process::lock(&self.state)
    }

    #[inline]
    pub(super) fn id(&self) -> StoreId {
        self.id
    }

    pub(super) fn is_locked(&self) -> bool {
        matches!(self.state.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// `false` in a forked child, which must leave the store alone.
    #[inline]
    pub(super) fn is_ours(&self) -> bool {
        is_generation(self.id.generation)
    }

    #[inline]
    pub(super) fn index(&self) -> &'static Index {
        self.index
    }

    #[inline]
    pub(super) fn shared(&self) -> &'static Shared {
        self.shared
    }

    #[inline]
    pub(super) fn bell(&self) -> &Bell {
        &self.signals.bell
    }

    pub(super) fn alarm(&self) -> &Bell {
        &self.signals.alarm
    }

    /// Wakes the background thread, even from a rest.
    pub(super) fn raise_alarm(&self) {
        self.signals.alarm.ring();
        self.signals.bell.ring();
    }

    /// Says that the calling thread is the background thread, or that it is ending.
    pub(super) fn set_background(&self, is_running: bool) {
        self.signals.background.store(if is_running { this_thread() } else { 0 }, Relaxed);
    }

    /// Whether the caller is the background thread.
    pub(super) fn is_background(&self) -> bool {
        self.signals.background.load(Relaxed) == this_thread()
    }

    #[inline]
    pub(super) fn epoch(&self) -> u64 {
        self.signals.epoch.load(SeqCst)
    }

    pub(super) fn note_endless_sampling(&self) {
        self.signals.endless_sampling_at.store(now().as_millis() as u64, Relaxed);
    }

    /// Whether the eviction for whose sake entries were sampled endlessly has stopped.
    pub(super) fn may_end_sampling(&self) -> bool {
        now()
            > Duration::from_millis(self.signals.endless_sampling_at.load(Relaxed))
                + ENDLESS_SAMPLING_PAUSE
    }

    /// Whether there has been an event on everything since the last [`recover`](Self::recover).
    pub(super) fn must_recover(&self, state: &CacheState) -> bool {
        state.recovered_epoch != self.epoch()
    }

    /// Collects what an abandoned event has left behind. Each is followed by one on everything.
    pub(super) fn recover(&self, state: &mut CacheState) {
        let epoch = self.epoch();
        if state.recovered_epoch != epoch && state.collect_abandoned() {
            state.recovered_epoch = epoch;
        }
    }

    pub(super) fn count_seatless_hit(&self) {
        self.signals.seatless_hits.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn count_registering(&self, time: Duration) {
        if !time.is_zero() {
            self.signals.nanoseconds_registering.fetch_add(time.as_nanos() as u64, Relaxed);
        }
    }

    pub(super) fn counters(&'static self) -> Counters {
        let state = self.lock();
        let (mut counters, seatless) = (state.counters, self.signals.seatless_hits.load(Relaxed));
        counters.hits = counters.hits.wrapping_add(state.scanner.hits()).wrapping_add(seatless);
        counters.note_peak();
        counters.invalidations = self.signals.invalidations.load(Relaxed);
        counters.registering =
            Duration::from_nanos(self.signals.nanoseconds_registering.load(Relaxed));
        counters
    }

    /// Retires an entry that a check has found stale.
    pub(super) fn retire(&self, entry: &'static Entry) {
        on_event_path(|_| {
            if self.index.retire(entry, AddrRange::ALL) {
                self.bell().ring();
            }
        });
    }

    /// The caller is one of the event path's readers.
    #[inline(always)]
    pub(super) fn invalidate(&self, range: AddrRange) {
        if !self.index.is_clear(range) {
            self.retire_all(range);
        }
    }

    #[inline(never)]
    fn retire_all(&self, range: AddrRange) {
        if range == AddrRange::ALL {
            // Either a miss sees the count move, or the walk finds its pending entry.
            self.signals.epoch.fetch_add(1, SeqCst);
            fence_after_rmw();
        }
        let retired = self.index.invalidate(range);
        if retired > 0 {
            self.signals.invalidations.fetch_add(retired, SeqCst);
        }
        if retired > 0 || range == AddrRange::ALL {
            self.bell().ring();
        }
    }
}

/// A store's lock, and what the tasks have come to that were run on the way. The lock is never held
/// while calling the allocator, a registrar, a monitor or the log.
pub(super) struct Locked {
    pub(super) store: &'static Store,
    /// `None` inside [`unlocked`](Self::unlocked), and at the end.
    guard: Option<MutexGuard<'static, CacheState>>,
    pub(super) progress: Progress,
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) deregistered: usize,
    /// The first failure. All are counted and logged, so most callers drop this.
    pub(super) failure: Option<Error>,
}

impl Progress {
    pub(super) fn result(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Locked {
    /// Runs `work` with the lock let go.
    #[inline(always)]
    pub(super) fn unlocked<T>(&mut self, work: impl FnOnce(&mut Progress) -> T) -> T {
        self.guard = None;
        let result = work(&mut self.progress);
        self.guard = Some(self.store.guard());
        result
    }

    /// Lets go of the lock for good. Once the users and the last entry have gone, this also drops the
    /// registrar and vacates the store.
    #[inline(always)]
    pub(super) fn unlock_or_close(&mut self) {
        let registrar = self.close();
        self.guard = None;
        if registrar.is_some() {
            cold_path();
            self.store.signals.is_vacant.store(true, Release);
        }
    }
}

impl Deref for Locked {
    type Target = CacheState;

    #[inline]
    fn deref(&self) -> &CacheState {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked {
    #[inline]
    fn deref_mut(&mut self) -> &mut CacheState {
        self.guard.as_mut().expect("the lock is held")
    }
}

pub(super) struct Subscriber(pub(super) &'static Store);

#[expect(unsafe_code)]
// SAFETY: invalidating only reads the table and exchanges atomics, and the bell never waits.
unsafe impl InlineSubscriber for Subscriber {
    fn on_event(&self, event: Event) {
        self.before_discard(event.range());
    }

    #[inline(always)]
    fn before_discard(&self, range: AddrRange) {
        if self.0.is_ours() {
            self.0.invalidate(range);
        }
    }
}
