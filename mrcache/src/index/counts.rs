//! Canonical holds that write no shared line.
//!
//! All counted holds of an entry have the same word, so a release may end any one of them. A thread
//! therefore keeps counts of its own, in slots that have an entry and a number. A hold moves there
//! from the thread's ring, and scans read the ring first, so they miss neither. A release takes from
//! the thread's own count if it can, and otherwise from the entry's.
//!
//! If both are zero, the hold is in another thread's count. The releaser then *gathers*, under the
//! cache's lock: it stops all threads' counts, passes a heavy barrier, and moves them to their
//! entries. An owner writes its slot with a plain store, passes a light barrier, and looks whether
//! it has been stopped. If not, a gatherer will see that store. If so, it takes the lock and looks
//! at the slot, where the gatherer has left a mark unless the store came later.
//!
//! A thread that has been stopped uses the entries' counts for a while, and twice as long each time.

use super::entry::Entry;
use super::hold::{Hold, LOW_BITS, STOP, Slot};
use crate::base::arena::{Arena, Blank};
use crate::base::barrier;
use crate::base::link::Link;
use crate::base::sync::{AtomicU64, OWN_COUNTS, step, store_beside_swap};
use std::hint::cold_path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{array, ptr};

/// For how many hits a thread is stopped the first time.
const FIRST_PAUSE: u64 = 1024;

#[repr(align(128))]
struct Slots([Slot; OWN_COUNTS]);

impl Default for Slots {
    fn default() -> Self {
        Self(array::from_fn(|_| Slot::default()))
    }
}

#[expect(unsafe_code)]
// SAFETY: it has only atomics.
unsafe impl Blank for Slots {}

impl Slots {
    /// The slot of an entry, and the entry's address. Entries lie in rows, so few of them meet.
    #[inline(always)]
    fn of(&self, entry: &Entry) -> (&Slot, usize) {
        let address = ptr::from_ref(entry).expose_provenance();
        (&self.0[address / size_of::<Entry>() % OWN_COUNTS], address)
    }
}

/// One seat's counts. The fields change only under the cache's lock, and only the owner starts them.
#[derive(Default)]
pub(super) struct Counts {
    /// The slots, unless they are stopped.
    running: Link<Slots>,
    slots: Link<Slots>,
    /// The number of the seat's hits from which they may start again.
    resume_at: AtomicU64,
    pause: AtomicU64,
}

impl Counts {
    pub(super) fn slots(&self) -> Option<&'static [Slot]> {
        self.slots.load(Relaxed).map(|slots| &slots.0[..])
    }

    pub(super) fn start(&self, arena: &mut Arena) {
        if self.running.load(Relaxed).is_none() {
            let slots = self.slots.load(Relaxed).or_else(|| arena.blank().ok());
            slots.iter().flat_map(|it| &it.0).for_each(|slot| slot.word().store(0, Relaxed));
            self.slots.store(slots, Relaxed);
            self.running.store(slots, Relaxed);
        }
    }

    /// Returns whether they were running.
    pub(super) fn stop(&self, hits: u64) -> bool {
        let was_running = self.running.take(Relaxed).is_some();
        if was_running {
            let pause = self.pause.load(Relaxed).saturating_mul(2).max(FIRST_PAUSE);
            self.pause.store(pause, Relaxed);
            self.resume_at.store(hits.saturating_add(pause), Relaxed);
        }
        was_running
    }

    /// Follows `stop` and a heavy barrier.
    pub(super) fn gather(&self) {
        for slot in self.slots().into_iter().flatten() {
            if let (Some(entry), count) = Slot::split(slot.word().swap(STOP, Acquire)) {
                (0..count).for_each(|_| entry.life().hold_again());
            }
        }
    }

    /// Whether the owner's latest store for `entry` came after the gathering. It is then undone.
    pub(super) fn came_too_late(&self, entry: &Entry) -> bool {
        let is_late = |slots: &Slots| slots.of(entry).0.word().swap(STOP, Relaxed) != STOP;
        self.slots.load(Relaxed).is_some_and(is_late)
    }

    /// Writes a slot, and returns whether that is sure to count.
    #[inline(always)]
    fn write(&self, slot: &Slot, word: usize) -> bool {
        store_beside_swap(slot.word(), word);
        // The slot must be visible before the link, and then the entry's state, are read.
        step!("counter's barrier", barrier::light());
        step!("look at the counts", self.running.load(Relaxed).is_some(), else true)
    }
}

/// How far a hold has come on its way into the calling thread's counts.
#[must_use]
pub(crate) enum Canonical {
    /// This hold has taken its place.
    Done(Hold),
    /// It was counted while the counts were gathered, and is still to be released.
    Unsure(Hold),
    /// Nothing has changed. `may_start` says that it is time to start the thread's counts.
    Refused { hold: Hold, may_start: bool },
}

impl Canonical {
    #[inline(always)]
    pub(crate) fn of(hold: Hold) -> Self {
        let (Some(held_in), entry) = (hold.slot(), hold.entry()) else { return Self::Done(hold) };
        // An entry needs a check where `membarrier` is denied, and a light barrier is not enough.
        let seat = entry.seats().first_choice().filter(|_| !entry.state().needs_check());
        let Some(seat) = seat.filter(|seat| seat.has_just_filled(held_in)) else {
            cold_path();
            return Self::Refused { hold, may_start: false };
        };
        let counts = seat.seat().counts();
        let Some(slots) = counts.running.load(Relaxed) else {
            cold_path();
            let may_start = seat.seat().hits() >= counts.resume_at.load(Relaxed);
            return Self::Refused { hold, may_start };
        };
        let (slot, address) = slots.of(entry);
        let word = match slot.word().load(Relaxed) {
            0 => address + 1,
            word if word.wrapping_sub(address) < LOW_BITS => word + 1,
            _ => return Self::Refused { hold, may_start: false },
        };
        if !counts.write(slot, word) {
            cold_path();
            return Self::Unsure(hold);
        }
        // The entry stays held, so there is nothing to follow up.
        held_in.word().store(0, Release);
        Self::Done(Hold::counted(entry))
    }
}

/// What has come of taking a hold from the calling thread's count.
pub(super) enum Taken {
    /// The thread has none.
    No,
    /// The count still holds the entry.
    One,
    /// The slot is clear.
    Last,
    /// The counts were gathered meanwhile.
    Unsure,
}

#[inline(always)]
pub(super) fn take(entry: &Entry) -> Taken {
    let Some(seat) = entry.seats().first_choice() else { return Taken::No };
    let counts = seat.seat().counts();
    let Some(slots) = counts.running.load(Relaxed) else { return Taken::No };
    let (slot, address) = slots.of(entry);
    let (word, taken) = match slot.word().load(Relaxed).wrapping_sub(address) {
        1 => (0, Taken::Last),
        count @ 2..=LOW_BITS => (address + count - 1, Taken::One),
        _ => return Taken::No,
    };
    if counts.write(slot, word) { taken } else { Taken::Unsure }
}
