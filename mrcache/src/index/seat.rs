//! A seat: all that one thread writes when it hits in one cache.
//!
//! Its slots form a ring, and each hit takes the slot under the cursor. Handles that are released
//! in order therefore never collide, and others rarely do while the ring is a few times larger
//! than the number in flight. The ring's last slot always looks taken, so that a hit need not
//! test for the end. A ring that proves too small is replaced, and stays for the handles in it.
#![expect(unsafe_code, reason = "the cursor steps through a ring without a bounds check")]

use super::counts::Counts;
use super::entry::Entry;
use super::hold::{Hold, Slot};
use crate::base::arena::Arena;
use crate::base::link::Link;
use crate::base::sync::{
    AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, FIRST_RING, is_generation_at_rest,
};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, iter, ptr};

/// Each ring is this many times as long as the one before.
const GROWTH: usize = 4;
/// A thread that comes round a shorter ring gets a longer one, as each lap costs it a slow hit.
const BUSY_RING: usize = 1024;
/// Handles that do not fit a ring of this length are held by count.
const LONGEST_RING: usize = 16384;
/// A ring is crowded if more than one hit in this many finds its slot taken.
const CROWDED: usize = 32;
/// How many slots a hit tries before it gives up on the ring.
const TRIES: usize = 64;

/// The token of a seat whose slots the scans pass over. It is no process's generation.
const ASLEEP: u64 = u64::MAX;

pub(super) struct Ring {
    slots: &'static [Slot],
    older: Option<&'static Ring>,
}

impl Ring {
    /// A thread's first ring, or the one to follow `older`.
    pub(super) fn new(
        arena: &mut Arena,
        older: Option<&'static Self>,
    ) -> io::Result<&'static Self> {
        let slots: &[Slot] =
            arena.row(older.map_or(FIRST_RING, |ring| ring.slots.len() * GROWTH))?;
        slots.last().inspect(|last| last.stop());
        arena.place(Self { slots, older })
    }
}

/// Only the owner moves the cursor and counts the hits. The ring and the token change only under
/// the cache's lock.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Seat {
    /// A thread pointer, or 0.
    owner: AtomicUsize,
    /// A slot of the ring. A seat that has an owner has both.
    cursor: AtomicPtr<Slot>,
    /// The process's generation, or `ASLEEP`.
    token: AtomicU64,
    hits: AtomicU64,
    ring: Link<Ring>,
    counts: Counts,
    /// How many hits of this lap have found their slot taken.
    collisions: AtomicUsize,
    /// What the latest scan read in `hits`, and how many in a row have read that.
    scanned_hits: AtomicU64,
    idle_scans: AtomicU32,
    /// What the latest peek read in `hits`.
    peeked_hits: AtomicU64,
}

impl Seat {
    #[inline(always)]
    pub(super) fn as_owned_by(&'static self, thread: usize) -> Option<OwnSeat> {
        (self.owner.load(Relaxed) == thread).then_some(OwnSeat(self))
    }

    /// The thread that has the seat, or 0. One that has left has finished with it.
    pub(super) fn owner(&self) -> usize {
        self.owner.load(Acquire)
    }

    /// Gives a free seat to the calling thread.
    pub(super) fn take(&'static self, thread: usize, ring: &'static Ring) -> OwnSeat {
        OwnSeat(self).move_to(ring);
        self.owner.store(thread, Relaxed);
        OwnSeat(self)
    }

    /// Takes the rings from a seat that has no owner, with any handles that are still in them.
    pub(super) fn take_rings(&self) -> Option<&'static Ring> {
        (self.owner() == 0).then(|| self.ring.take(Relaxed))?
    }

    /// The slots of all of its rings, and then those of its counts, to which holds move from there.
    pub(super) fn slots(&self) -> impl Iterator<Item = &'static [Slot]> + use<> {
        let rings = iter::successors(self.ring.load(Relaxed), |ring| ring.older);
        rings.map(|ring| ring.slots).chain(self.counts.slots())
    }

    #[inline(always)]
    pub(super) fn counts(&self) -> &Counts {
        &self.counts
    }

    /// How many hits its owners have ever counted.
    pub(super) fn hits(&self) -> u64 {
        self.hits.load(Relaxed)
    }

    /// Counts a scan, and returns how many in a row have found no new hit.
    pub(super) fn idle_scans(&self) -> u32 {
        let hits = self.hits();
        let is_idle = hits == self.scanned_hits.load(Relaxed);
        let scans = if is_idle { self.idle_scans.load(Relaxed) + 1 } else { 0 };
        self.scanned_hits.store(hits, Relaxed);
        self.idle_scans.store(scans, Relaxed);
        scans
    }

    /// Counts a peek, and returns whether there has been a hit since the last.
    pub(super) fn is_worth_a_peek(&self) -> bool {
        let hits = self.hits();
        self.peeked_hits.swap(hits, Relaxed) != hits
    }

    pub(super) fn put_to_sleep(&self) {
        self.token.store(ASLEEP, Relaxed);
    }

    pub(super) fn wake(&self, generation: u64) {
        self.idle_scans.store(0, Relaxed);
        self.token.store(generation, Relaxed);
    }

    #[inline]
    pub(super) fn is_awake(&self) -> bool {
        self.token.load(Relaxed) != ASLEEP
    }
}

/// The seat of the calling thread. It must not leave that thread.
#[derive(Clone, Copy)]
pub(crate) struct OwnSeat(&'static Seat);

impl OwnSeat {
    #[inline]
    pub(super) fn seat(self) -> &'static Seat {
        self.0
    }

    /// The slot under the cursor, and the cursor's next place. That is not made from the reference,
    /// which gives no right to any other slot.
    #[inline(always)]
    fn cursor(self) -> (&'static Slot, *const Slot) {
        let cursor = self.0.cursor.load(Relaxed);
        // SAFETY: the seat has a ring, and the cursor never moves beyond that ring's last slot.
        (unsafe { &*cursor }, cursor.wrapping_add(1))
    }

    #[inline(always)]
    fn point_at(self, slot: *const Slot) {
        self.0.cursor.store(slot.cast_mut(), Relaxed);
    }

    /// Whether `slot` is the one that the thread's latest hit has taken.
    #[inline(always)]
    pub(super) fn has_just_filled(self, slot: &Slot) -> bool {
        ptr::eq(ptr::from_ref(slot).wrapping_add(1), self.cursor().0)
    }

    /// Publishes `entry` in the slot under the cursor, and counts a hit if it then `is_good`.
    /// Otherwise it fails, perhaps with a hold in hand that the caller must release.
    #[inline(always)]
    pub(super) fn hold_if(
        self,
        entry: &'static Entry,
        is_good: impl FnOnce() -> bool,
    ) -> Result<Hold, Option<Hold>> {
        let (slot, next) = self.cursor();
        let Some(hold) = slot.hold(entry) else {
            std::hint::cold_path();
            return Err(None);
        };
        if !is_good() {
            std::hint::cold_path();
            return Err(Some(hold));
        }
        // The slot was free, so it is not the ring's last.
        self.point_at(next);
        self.count_hit();
        Ok(hold)
    }

    /// Publishes `entry` in the next free slot, if one is near. The caller must then check the
    /// entry, and that the seat is awake.
    #[inline]
    pub(super) fn hold(self, entry: &'static Entry) -> Option<Hold> {
        let slots = self.0.ring.load(Relaxed)?.slots;
        let last = slots.last()?;
        for tried in 0..TRIES.min(slots.len()) {
            let (slot, next) = self.cursor();
            if ptr::eq(slot, last) {
                self.point_at(slots.as_ptr());
                self.0.collisions.store(0, Relaxed);
                continue;
            }
            self.point_at(next);
            if let Some(hold) = slot.hold(entry) {
                return Some(hold);
            }
            if tried == 0 {
                self.0.collisions.store(self.0.collisions.load(Relaxed) + 1, Relaxed);
            }
        }
        self.0.collisions.store(slots.len(), Relaxed);
        None
    }

    #[inline(always)]
    pub(crate) fn count_hit(self) {
        self.0.hits.store(self.0.hits.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Whether the seat is awake, this is no forked child, and no monitor is holding hits.
    #[inline(always)]
    pub(crate) fn allows_quick_hit(self) -> bool {
        is_generation_at_rest(self.0.token.load(Relaxed))
    }

    /// Whether the seat is asleep, or should have a longer ring.
    #[inline]
    pub(crate) fn needs_upkeep(self) -> bool {
        !self.0.is_awake() || self.outgrown_ring().is_some()
    }

    /// The ring, if it is time for a longer one.
    #[inline]
    pub(super) fn outgrown_ring(self) -> Option<&'static Ring> {
        self.0.ring.load(Relaxed).filter(|Ring { slots, .. }| {
            let has_come_round = slots.last().is_some_and(|last| ptr::eq(last, self.cursor().0));
            let is_crowded = self.0.collisions.load(Relaxed) * CROWDED > slots.len();
            slots.len() < LONGEST_RING && (is_crowded || has_come_round && slots.len() < BUSY_RING)
        })
    }

    pub(super) fn move_to(self, ring: &'static Ring) {
        self.0.ring.store(Some(ring), Relaxed);
        self.0.collisions.store(0, Relaxed);
        self.point_at(ring.slots.as_ptr());
    }

    /// Gives the seat up at the end of its thread. The handles in its slots stay valid.
    pub(crate) fn leave(self) {
        self.0.owner.store(0, Release);
    }
}
