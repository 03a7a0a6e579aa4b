//! Learning that no slot holds an entry, with as few barriers as possible. Everything here runs
//! under the cache's lock.
//!
//! An entry is *closed* once it is sampled or retired: a thread that stores it in a slot after
//! that lets go again. A *scan* passes a heavy barrier and reads the slots. So if an entry was
//! closed before the latest scan, has stayed closed, and was not found by that scan, no slot
//! holds it. One scan settles that for every entry that is closed at the time, and an entry that
//! has been sampled all its life needs none.
//!
//! A scan reads only the seats that are *awake*. It puts a seat without recent hits to sleep
//! before its barrier, and a holder looks at its seat after its own barrier, so nothing is stored
//! in a sleeping seat to stay. The scan notes on each entry that it finds there that a sleeping
//! seat had it. Only to claim such an entry must a scan be *deep*, and read every seat.

use super::entry::Entry;
use super::hold::{LOW_BITS, Slot};
use super::seat::{OwnSeat, Ring, Seat};
use super::seats::{SEATS, Seats};
use super::state::AfterRelease;
use crate::base::arena::Arena;
use crate::base::barrier;
use crate::base::sync::{IDLE_SCANS, step};
use mrcache_process::this_thread;
use std::sync::atomic::Ordering::Acquire;
use std::{iter, ptr};

/// Takes `slot` as the one in which `entry` was seen, unless an earlier one still holds it, and so
/// is likely to go on.
fn note_slot(entry: &Entry, slot: &'static Slot) {
    if !is_still_in_its_slot(entry) {
        entry.record().seen.slot.set(Some(slot.word()));
    }
}

/// Whether the slot in which the entry was last seen still holds it.
#[inline]
fn is_still_in_its_slot(entry: &Entry) -> bool {
    let slot = entry.record().seen.slot.get();
    slot.is_some_and(|slot| slot.load(Acquire) & !LOW_BITS == ptr::from_ref(entry).addr())
}

/// A set of seats, by their numbers.
#[derive(Clone, Copy)]
struct Numbers([u64; SEATS.div_ceil(64)]);

impl Numbers {
    const NONE: Self = Self([0; _]);

    fn set(&mut self, number: usize, is_member: bool) {
        let word = &mut self.0[number / 64];
        *word = *word & !(1 << (number % 64)) | u64::from(is_member) << (number % 64);
    }

    fn members(self) -> impl Iterator<Item = usize> {
        self.0.into_iter().enumerate().flat_map(|(at, mut word)| {
            iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
                word &= word - 1;
                Some(at * 64 + bit)
            })
        })
    }
}

/// The half of the seats that is under the lock.
pub(crate) struct Scanner {
    seats: &'static Seats,
    /// The token that lets an awake seat's owner hit.
    generation: u64,
    rings: Arena,
    /// The seats that have ever had an owner.
    used: Numbers,
    awake: Numbers,
    /// The number of the latest scan, and of the latest deep one. Neither is ever 0.
    latest: u64,
    latest_deep: u64,
    /// How many entries there are whose holders may pass no more than a light barrier.
    quick_entries: usize,
    barriers: u64,
}

impl Scanner {
    pub(crate) fn new(seats: &'static Seats, generation: u64) -> Self {
        let (used, awake, rings) = (Numbers::NONE, Numbers::NONE, Arena::default());
        let (latest, latest_deep, quick_entries) = (1, 1, 0);
        Self {
            seats,
            generation,
            rings,
            used,
            awake,
            latest,
            latest_deep,
            quick_entries,
            barriers: 0,
        }
    }

    /// Seats the calling thread. It takes over the rings of a thread that has ended, if there is
    /// one, so that there are only as many as there have been threads at once.
    pub(crate) fn seat_this_thread(&mut self) -> Option<OwnSeat> {
        let (seats, number) = (self.seats, self.seats.vacancy()?);
        let mut left = [number].into_iter().chain(self.used.members());
        let ring = match left.find_map(|at| seats.at(at).take_rings()) {
            Some(ring) => ring,
            None => Ring::new(&mut self.rings, None).ok()?,
        };
        self.used.set(number, true);
        self.wake(number);
        Some(seats.at(number).take(this_thread(), ring))
    }

    /// Wakes the calling thread's seat, and gives it a longer ring if it needs one.
    pub(crate) fn keep_up_this_thread(&mut self) {
        let Some((number, seat)) = self.seats.numbered() else { return };
        self.wake(number);
        if let Some(ring) = seat.outgrown_ring() {
            seat.move_to(Ring::new(&mut self.rings, Some(ring)).unwrap_or(ring));
        }
    }

    /// Lets the calling thread count its own canonical holds.
    pub(crate) fn start_own_counts(&mut self) {
        self.seats.own().inspect(|seat| seat.seat().counts().start(&mut self.rings));
    }

    /// Follows a [`Canonical::Unsure`](super::Canonical::Unsure). Afterwards the hold is counted.
    pub(crate) fn confirm_canonical(&mut self, entry: &Entry) {
        if self.came_too_late(entry) {
            entry.life().hold_again();
        }
    }

    /// Finishes a release that needs other threads' counts, and says what that leaves to do.
    pub(crate) fn finish_release(
        &mut self,
        entry: &Entry,
        next: AfterRelease,
    ) -> Option<AfterRelease> {
        match next {
            AfterRelease::Confirm if !self.came_too_late(entry) => entry.life().queue_again(),
            AfterRelease::Confirm | AfterRelease::Gather => {
                let next = entry.life().release_count();
                if next != Some(AfterRelease::Gather) {
                    return next;
                }
                self.gather_counts();
                // There is a count now, unless the program has released a handle twice.
                entry.life().release_count().filter(|next| *next != AfterRelease::Gather)
            }
            _ => Some(next),
        }
    }

    fn came_too_late(&self, entry: &Entry) -> bool {
        self.seats.own().is_some_and(|seat| seat.seat().counts().came_too_late(entry))
    }

    /// Moves the counts of every thread to their entries.
    fn gather_counts(&mut self) {
        let mut stopped = Numbers::NONE;
        for number in self.used.members() {
            let seat = self.seats.at(number);
            stopped.set(number, seat.counts().stop(seat.hits()));
        }
        step!("gatherer's barrier", barrier::heavy(true));
        self.barriers += 1;
        stopped.members().for_each(|number| self.seats.at(number).counts().gather());
    }

    fn wake(&mut self, number: usize) {
        self.awake.set(number, true);
        self.seats.at(number).wake(self.generation);
    }

    /// All the hits that the seats have ever counted.
    pub(crate) fn hits(&self) -> u64 {
        self.used.members().fold(0, |sum, at| sum.wrapping_add(self.seats.at(at).hits()))
    }

    /// How many heavy barriers the scans have ever passed.
    pub(crate) fn barriers(&self) -> u64 {
        self.barriers
    }

    /// Takes note of a new pending entry.
    #[inline]
    pub(crate) fn entry_begins(&mut self, entry: &'static Entry) {
        let seen = &entry.record().seen;
        seen.unsure_in.set(0);
        seen.asleep_since.set(0);
        seen.slot.set(None);
        self.quick_entries += usize::from(!entry.state().needs_check());
    }

    #[inline]
    pub(crate) fn entry_ends(&mut self, entry: &Entry) {
        self.quick_entries -= usize::from(!entry.state().needs_check());
    }

    /// Whether the entry has a counted holder, or is still in the slot where it was last seen.
    #[inline]
    pub(crate) fn is_known_held(&self, entry: &'static Entry) -> bool {
        entry.state().has_holders() || is_still_in_its_slot(entry)
    }

    /// Looks at the busy seats with no barrier, so that [`is_known_held`](Self::is_known_held)
    /// knows of the entries that have been in a slot for long. It settles nothing.
    pub(crate) fn peek(&self) {
        let seats = self.awake.members().map(|at| self.seats.at(at));
        for slot in seats.filter(|seat| seat.is_worth_a_peek()).flat_map(Seat::slots).flatten() {
            slot.entry().inspect(|entry| note_slot(entry, slot));
        }
    }

    /// Closes an entry, or takes note that it has been retired, and forgets that it was used.
    #[inline]
    pub(crate) fn sample(&mut self, entry: &'static Entry) {
        if entry.life().sample() {
            step!("note of the scan", entry.record().seen.unsure_in.set(self.latest));
        }
    }

    /// Takes an idle live entry for good, out of the reach of hits and events.
    #[inline]
    pub(crate) fn claim_live(&mut self, entry: &'static Entry) -> bool {
        self.sample(entry);
        self.settle([entry].into_iter());
        self.is_in_no_slot(entry) && entry.life().claim_live()
    }

    /// Makes a scan if one could show that no slot holds some of these sampled entries.
    #[inline]
    pub(crate) fn settle(&mut self, entries: impl Iterator<Item = &'static Entry>) {
        let (mut is_needed, mut is_deep) = (false, false);
        for entry in entries {
            if !self.is_known_held(entry) && !self.is_in_no_slot(entry) {
                (is_needed, is_deep) = (true, is_deep || self.was_in_a_sleeping_seat(entry));
            }
        }
        if is_needed {
            self.scan(is_deep, false);
        }
    }

    /// Takes a queued entry for good, if the scans so far show that nobody holds it. The caller
    /// has sampled it since it was retired.
    #[inline]
    pub(crate) fn claim_queued(&mut self, entry: &'static Entry) -> bool {
        self.is_in_no_slot(entry) && entry.life().claim_queued()
    }

    /// Parks queued entries that seem to be held, so that their releasers queue them again.
    /// `on_claim` gets each one that proves to be free after all. This empties the slice.
    pub(crate) fn park(
        &mut self,
        entries: &mut [Option<&'static Entry>],
        mut on_claim: impl FnMut(&'static Entry),
    ) {
        for place in &mut *entries {
            place.take_if(|entry| entry.life().park());
        }
        let mut unsure = entries.iter().flatten().filter(|entry| !self.is_in_no_slot(entry));
        if let Some(first) = unsure.next() {
            let is_deep = unsure.chain([first]).any(|entry| self.was_in_a_sleeping_seat(entry));
            self.scan(is_deep, true);
        }
        for entry in entries.iter_mut().filter_map(Option::take) {
            if self.is_in_no_slot(entry) && entry.life().claim_parked() {
                on_claim(entry);
            }
        }
    }

    /// The entry is closed, and has been since the caller last sampled it.
    #[inline]
    fn is_in_no_slot(&self, entry: &'static Entry) -> bool {
        entry.record().seen.unsure_in.get() != self.latest && !self.was_in_a_sleeping_seat(entry)
    }

    #[inline]
    fn was_in_a_sleeping_seat(&self, entry: &'static Entry) -> bool {
        entry.record().seen.asleep_since.get() == self.latest_deep
    }

    /// Any thread may release, so a scan that `pairs_with_releases` always passes the barrier.
    /// Otherwise it needs none unless another thread's seat is awake.
    #[inline(never)]
    fn scan(&mut self, is_deep: bool, pairs_with_releases: bool) {
        let (seats, thread, mut has_company) = (self.seats, this_thread(), false);
        for seat in self.awake.members().map(|at| seats.at(at)) {
            has_company |= ![0, thread].contains(&seat.owner());
            if seat.idle_scans() >= IDLE_SCANS {
                seat.put_to_sleep();
            }
        }
        if has_company || step!("barrier for releases", pairs_with_releases, else false) {
            // The states and the tokens must be visible before the slots are read.
            step!("reclaimer's barrier", barrier::heavy(self.quick_entries > 0));
            self.barriers += 1;
        }
        self.latest += 1;
        self.latest_deep += u64::from(is_deep);
        for number in if is_deep { self.used } else { self.awake }.members() {
            let is_awake = seats.at(number).is_awake();
            self.awake.set(number, is_awake);
            for slot in seats.at(number).slots().flatten() {
                let Some(entry) = slot.entry() else { continue };
                let seen = &entry.record().seen;
                seen.unsure_in.set(self.latest);
                if !is_awake {
                    step!("note on a sleeping seat", seen.asleep_since.set(self.latest_deep));
                }
                note_slot(entry, slot);
            }
        }
    }
}
