//! Where a cache's entries live. A store is never freed, because the release of a handle may
//! look at it at any time; the next cache to open takes it over, with its pools.
//!
//! [`Store::invalidate`] and the subscriber are on the event path: they only record.

use super::commons::Commons;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::pool::Arena;
use crate::base::thread::thread_pointer;
use crate::base::time::now;
use crate::books::{Books, Need, Terms};
use crate::index::{Entry, Index};
use crate::terms::Counters;
use monitor_core::support::on_event_path;
use monitor_core::{AddrRange, Event, InlineSubscriber};
use mrcache_process::{Bell, fence_after_rmw, generation, is_generation};
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

/// Hits thaw a frozen entry once no other has been made for this long.
const FROST: Duration = Duration::from_millis(200);

/// Who deregisters what nobody is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The background thread.
    Background,
    /// The cache's callers, as they come by.
    Callers,
    /// The cache is closing or has gone, so each release sees to its own entry.
    Closed,
}

/// What is under a store's lock. The lock is never held while calling the allocator, a registrar,
/// a monitor or `tracing`.
pub(super) struct Desk {
    books: Books,
    pub(super) stage: Stage,
    /// What other caches have asked this one to unpin.
    pub(super) demand: Option<Need>,
    /// Until this time other caches do not wait for a demand that they could do without.
    pub(super) slow_until: Duration,
    /// Some chores have been left, as by a callback that was too deep. The outermost call runs them.
    pub(super) is_owing: bool,
    /// The cache and its background thread, for as long as each is there.
    users: usize,
    /// The count of upheavals at the last look for what a jump out of an event has left behind.
    recovered: u64,
}

impl Deref for Desk {
    type Target = Books;

    #[inline]
    fn deref(&self) -> &Books {
        &self.books
    }
}

impl DerefMut for Desk {
    #[inline]
    fn deref_mut(&mut self) -> &mut Books {
        &mut self.books
    }
}

pub(super) type Locked = MutexGuard<'static, Desk>;

/// Hits read the first fields, so those share no cache line with the ones that change.
#[repr(C)]
pub(super) struct Store {
    index: &'static Index,
    generation: u64,
    commons: &'static Commons,
    older: Link<Store>,
    signals: Signals,
    desk: Mutex<Desk>,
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
    stray_hits: AtomicU64,
    invalidations: AtomicU64,
    nanoseconds_registering: AtomicU64,
    /// When the latest frozen entry was made, in milliseconds.
    frozen_at: AtomicU64,
    /// Counts the events on everything. A monitor that stops sends one, which voids its watches.
    upheavals: AtomicU64,
}

impl Linked for Store {
    fn link(&self) -> &Link<Self> {
        &self.older
    }
}

impl Store {
    /// A store that the caller has taken. Most of its pages are never touched.
    pub(super) fn new(commons: &'static Commons) -> io::Result<&'static Self> {
        let (mut arena, generation) = (Arena::default(), generation());
        let index = arena.blank()?;
        let desk = Mutex::new(Desk {
            books: Books::new(index, generation),
            stage: Stage::Closed,
            demand: None,
            slow_until: Duration::ZERO,
            is_owing: false,
            users: 0,
            recovered: 0,
        });
        let (older, signals) = Default::default();
        arena.place(Self { index, generation, commons, older, signals, desk })
    }

    /// Takes the store for a new cache, if it is vacant.
    pub(super) fn take(&self) -> bool {
        self.signals.is_vacant.swap(false, Acquire)
    }

    /// Starts a cache's use of a store that the caller has taken. The cache is its first user.
    pub(super) fn open(&'static self, terms: Terms, unpins_at_fork: bool) {
        let Signals { stray_hits, invalidations, nanoseconds_registering, .. } = &self.signals;
        for count in [stray_hits, invalidations, nanoseconds_registering] {
            count.store(0, Relaxed);
        }
        let mut desk = self.lock();
        desk.open(terms);
        self.signals.unpins_at_fork.store(unpins_at_fork, Relaxed);
        (desk.stage, desk.users) = (Stage::Callers, 1);
        (desk.demand, desk.slow_until) = (None, Duration::ZERO);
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

    pub(super) fn add_user(&'static self) {
        self.lock().users += 1;
    }

    pub(super) fn remove_user(&'static self) {
        let mut desk = self.lock();
        desk.users -= 1;
        self.unlock(desk);
    }

    /// Lets go of the lock. Once the users and the last entry have gone, this also drops the
    /// registrar and vacates the store.
    #[inline]
    pub(super) fn unlock(&self, mut desk: Locked) {
        if desk.users == 0
            && let Some(backend) = desk.close()
        {
            drop(desk);
            self.signals.is_vacant.store(true, Release);
            drop(backend);
        }
    }

    #[inline]
    pub(super) fn lock(&'static self) -> Locked {
        self.desk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_locked(&self) -> bool {
        matches!(self.desk.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// `false` in a forked child, which must leave the store alone.
    #[inline]
    pub(super) fn is_ours(&self) -> bool {
        is_generation(self.generation)
    }

    #[inline]
    pub(super) fn index(&self) -> &'static Index {
        self.index
    }

    #[inline]
    pub(super) fn commons(&self) -> &'static Commons {
        self.commons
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
        self.signals.background.store(if is_running { thread_pointer() } else { 0 }, Relaxed);
    }

    /// Whether the caller is the background thread.
    pub(super) fn is_background(&self) -> bool {
        self.signals.background.load(Relaxed) == thread_pointer()
    }

    #[inline]
    pub(super) fn upheavals(&self) -> u64 {
        self.signals.upheavals.load(SeqCst)
    }

    pub(super) fn note_frozen_entry(&self) {
        self.signals.frozen_at.store(now().as_millis() as u64, Relaxed);
    }

    /// Whether the eviction for whose sake entries were frozen has stopped.
    pub(super) fn is_thawing(&self) -> bool {
        now() > Duration::from_millis(self.signals.frozen_at.load(Relaxed)) + FROST
    }

    /// Whether there has been an event on everything since the last [`recover`](Self::recover).
    pub(super) fn must_recover(&self, desk: &Desk) -> bool {
        desk.recovered != self.upheavals()
    }

    /// Collects what an abandoned event has left behind. Each is followed by one on everything.
    pub(super) fn recover(&self, desk: &mut Desk) {
        let upheavals = self.upheavals();
        if desk.recovered != upheavals && desk.collect_abandoned() {
            desk.recovered = upheavals;
        }
    }

    pub(super) fn count_stray_hit(&self) {
        self.signals.stray_hits.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn count_registering(&self, time: Duration) {
        if !time.is_zero() {
            self.signals.nanoseconds_registering.fetch_add(time.as_nanos() as u64, Relaxed);
        }
    }

    pub(super) fn counters(&'static self) -> Counters {
        let mut counters = self.lock().counters();
        counters.hits = counters.hits.wrapping_add(self.signals.stray_hits.load(Relaxed));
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
            // Either a miss sees the count move, or the walk finds its placeholder.
            self.signals.upheavals.fetch_add(1, SeqCst);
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
