//! The one word that holds an entry's state, and every change that it can undergo. Used on the
//! event path: nothing here allocates, locks, waits or panics.
//!
//! ```text
//! Free -> Pending -> Live -> Queued <-> Parked -> Free
//!            |        |        |
//!            |        +--------+----------------> Free
//!         (Raced) -> (Uncached) -> Free
//! ```
//!
//! A hit through a slot leaves no trace, so eviction *samples* an entry to learn whether it is in
//! use. A sampled entry may not be held through a slot. A hit on it adds to its count of holders,
//! and takes one off its samples in the same exchange. When none are left, hits use slots again.

use crate::base::sync::{AtomicU64, SAMPLES, step};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

// The fields of the word, from the low bits up. Its low byte is zero exactly when the entry is
// live, is not sampled, and needs no check.
const SAMPLES_LEFT: u64 = 0b1111;
const PHASE: u64 = 0b111 << 4;
/// A hit must ask a monitor, or pass a real fence. The quick paths do neither.
const CHECK: u64 = 1 << 7;
/// The entry is not charged, so its last counted release must be reported.
const REPORTS: u64 = 1 << 8;
/// Hits leave the last of the samples, so that every hold of the entry is counted.
const ENDLESS: u64 = 1 << 9;
const ONE_HOLDER: u64 = 1 << 10;
const ONE_LIFE: u64 = 1 << 37;
/// A count that reaches this stays there, and the entry is leaked.
const HOLDERS: u64 = ONE_LIFE - ONE_HOLDER;

const LIVE: u64 = 0;
const FREE: u64 = 1 << 4;
/// In the table, and being registered.
const PENDING: u64 = 2 << 4;
/// A pending entry that an event has hit.
const RACED: u64 = 3 << 4;
/// Retired, and on its way to a reclaimer.
const QUEUED: u64 = 4 << 4;
/// Retired and on no list. Whoever releases it queues it again.
const PARKED: u64 = 5 << 4;
/// Registered for one request, and held by count alone.
const UNCACHED: u64 = 6 << 4;

// `mrcache.h` compiles this test into C programs.
const _: () = assert!(PHASE | CHECK == 0xf0 && LIVE == 0 && SAMPLES <= SAMPLES_LEFT);

/// For how long a new entry is sampled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sampling {
    /// Hits hold it through slots from the start.
    Off,
    /// Its first few hits hold it by count.
    Brief,
    /// Every hit does, until [`Life::let_sampling_end`].
    Endless,
}

/// What the releaser of a handle must do next.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum AfterRelease {
    /// The entry is retired and now queued: hand it to a reclaimer.
    Enqueue,
    /// That was the last count on an entry that was not charged because it was held: charge it again.
    Report,
    /// That was the last handle of an uncached registration: deregister it.
    Deregister,
    /// The hold is in another thread's counts, so it has not been released. The scanner does that.
    Gather,
    /// The thread's own counts were gathered while it took the hold from them. The scanner knows
    /// whether that came in time.
    Confirm,
}

/// A reading of an entry's state.
#[derive(Clone, Copy)]
pub(crate) struct State(u64);

impl State {
    #[inline]
    fn phase(self) -> u64 {
        self.0 & PHASE
    }

    #[inline]
    fn with_phase(self, phase: u64) -> u64 {
        self.0 & !PHASE | phase
    }

    #[inline]
    pub(crate) fn is_live(self) -> bool {
        self.phase() == LIVE
    }

    pub(crate) fn is_pending(self) -> bool {
        self.phase() == PENDING
    }

    #[inline]
    pub(crate) fn can_retire(self) -> bool {
        matches!(self.phase(), LIVE | PENDING)
    }

    /// Tells this life of the entry from the ones before and after it.
    pub(crate) fn life(self) -> u64 {
        self.0 / ONE_LIFE
    }

    pub(crate) fn is_retired(self) -> bool {
        matches!(self.phase(), QUEUED | PARKED)
    }

    /// Whether it has counted holders. Slots may hold it besides.
    #[inline]
    pub(crate) fn has_holders(self) -> bool {
        self.0 & HOLDERS != 0
    }

    /// Whether its last counted holder will report its release.
    pub(crate) fn will_report(self) -> bool {
        self.0 & REPORTS != 0
    }

    #[inline]
    pub(crate) fn is_sampled(self) -> bool {
        self.0 & SAMPLES_LEFT != 0
    }

    #[inline]
    pub(crate) fn is_sampled_endlessly(self) -> bool {
        self.0 & ENDLESS != 0
    }

    /// Whether it has been hit since its sampling last began, or has never been sampled.
    #[inline]
    pub(crate) fn was_used(self) -> bool {
        self.0 & SAMPLES_LEFT != SAMPLES
    }

    /// Whether the quick paths keep off the entry throughout this life.
    #[inline]
    pub(crate) fn needs_check(self) -> bool {
        self.0 & CHECK != 0
    }

    /// Whether it is live, is not sampled, and needs no check.
    #[inline]
    pub(super) fn allows_quick_hit(self) -> bool {
        self.0 as u8 == 0
    }

    /// Whether the release of a slot has nothing more to do.
    #[inline]
    pub(super) fn allows_quick_release(self) -> bool {
        self.0 & (PHASE | CHECK) == LIVE
    }

    #[inline]
    fn with_holder(self) -> u64 {
        if self.0 & HOLDERS == HOLDERS { self.0 } else { self.0 + ONE_HOLDER }
    }
}

/// The word itself.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Life(AtomicU64);

impl Life {
    #[inline]
    pub(super) fn read(&self) -> State {
        State(self.0.load(Acquire))
    }

    /// Makes a free entry pending, with the caller as its one counted holder.
    pub(super) fn begin(&self, sampling: Sampling, needs_check: bool) {
        let life = (self.0.load(Relaxed) & !(ONE_LIFE - 1)).wrapping_add(ONE_LIFE);
        let samples = match sampling {
            Sampling::Off => 0,
            Sampling::Brief => SAMPLES,
            Sampling::Endless => SAMPLES | ENDLESS,
        };
        let check = if needs_check { CHECK } else { 0 };
        self.0.store(life | ONE_HOLDER | check | PENDING | samples, Release);
    }

    /// Makes a pending entry live, unless an event has hit it. This publishes the key.
    #[inline]
    pub(crate) fn go_live(&self) -> bool {
        let is_intact = |state: State| step!("miss's recheck", state.is_pending(), else true);
        self.update(|state| is_intact(state).then(|| state.with_phase(LIVE))).is_some()
    }

    /// Keeps a pending entry, raced or not, for its one request.
    pub(crate) fn go_uncached(&self) {
        self.update(|state| Some(state.with_phase(UNCACHED)));
    }

    /// Ends the life of an entry that only the caller has.
    pub(crate) fn end(&self) {
        self.0.store(self.read().with_phase(FREE), Release);
    }

    /// Retires a live entry or marks a pending one as raced, if it `is_affected`. On `true` the entry has
    /// become queued, and the caller must hand it to a reclaimer.
    #[inline]
    pub(super) fn retire(&self, is_affected: impl Fn() -> bool) -> bool {
        // The life number makes the exchange fail if the answer was about another life.
        let before = self.update(|state| match state.phase() {
            LIVE if is_affected() => Some(state.with_phase(QUEUED)),
            PENDING if is_affected() => Some(state.with_phase(RACED)),
            _ => None,
        });
        before.is_some_and(State::is_live)
    }

    /// Takes a counted hold if the entry is live, and uses up one of its samples.
    #[inline]
    pub(super) fn hold_if_live(&self) -> bool {
        let sample = |state: State| {
            u64::from(state.0 & SAMPLES_LEFT > u64::from(state.is_sampled_endlessly()))
        };
        self.update(|state| state.is_live().then(|| state.with_holder() - sample(state))).is_some()
    }

    /// Takes a counted hold if the entry is live or pending. The caller has the cache's lock.
    pub(crate) fn hold_if_listed(&self) -> bool {
        self.update(|state| state.can_retire().then(|| state.with_holder())).is_some()
    }

    /// Adds a counted hold to an entry that the caller holds.
    pub(super) fn hold_again(&self) {
        self.update(|state| Some(state.with_holder()));
    }

    /// Gives up a counted hold.
    #[inline]
    pub(super) fn release_count(&self) -> Option<AfterRelease> {
        let is_last = |state: State| state.0 & HOLDERS == ONE_HOLDER;
        let before = self.update(|state| match state.phase() {
            _ if !state.has_holders() => None,
            _ if state.0 & HOLDERS == HOLDERS => Some(state.0),
            _ if !is_last(state) => Some(state.0 - ONE_HOLDER),
            PARKED => Some(state.with_phase(QUEUED) - ONE_HOLDER),
            _ => Some((state.0 & !REPORTS) - ONE_HOLDER),
        });
        let Some(before) = before else { return Some(AfterRelease::Gather) };
        match before {
            before if !is_last(before) => None,
            before if before.phase() == PARKED => Some(AfterRelease::Enqueue),
            before if before.phase() == UNCACHED => Some(AfterRelease::Deregister),
            before => (before.is_live() && before.0 & REPORTS != 0).then_some(AfterRelease::Report),
        }
    }

    /// Follows the clearing of a slot. The entry may be in a later life by now; queueing that
    /// one only costs a reclaimer a look.
    pub(super) fn queue_again(&self) -> Option<AfterRelease> {
        let unheld = |state: State| state.phase() == PARKED && !state.has_holders();
        self.update(|state| unheld(state).then(|| state.with_phase(QUEUED)))
            .map(|_| AfterRelease::Enqueue)
    }

    /// Asks for a [`AfterRelease::Report`] from the last counted holder. Returns `false` if there is none.
    pub(crate) fn ask_for_report(&self) -> bool {
        self.update(|state| state.has_holders().then_some(state.0 | REPORTS)).is_some()
    }

    /// Lets hits use up the samples of an entry that was sampled endlessly.
    #[inline]
    pub(crate) fn let_sampling_end(&self) {
        self.update(|state| state.is_sampled_endlessly().then_some(state.0 & !ENDLESS));
    }

    /// Begins to sample the entry afresh, and returns whether slots could hold it until now.
    pub(super) fn sample(&self) -> bool {
        let sampled = |state: State| state.was_used().then_some(state.0 & !SAMPLES_LEFT | SAMPLES);
        self.update(sampled).is_some_and(|before| !before.is_sampled())
    }

    /// Parks a queued entry that the caller has taken off its list. Returns whether it has counted
    /// holders, the last of whom will then queue it again.
    pub(super) fn park(&self) -> bool {
        State(self.0.fetch_add(PARKED - QUEUED, SeqCst)).has_holders()
    }

    /// Takes for good a live entry that is sampled and has no counted holder.
    pub(super) fn claim_live(&self) -> bool {
        self.claim(|state| {
            state.is_live() && step!("look at the samples", state.is_sampled(), else true)
        })
    }

    /// Takes for good a queued entry, off the caller's list, that has no counted holder.
    pub(super) fn claim_queued(&self) -> bool {
        self.claim(|state| state.phase() == QUEUED)
    }

    /// Takes for good a parked entry that has no counted holder, and has not been queued again.
    pub(super) fn claim_parked(&self) -> bool {
        self.claim(
            |state| step!("look at the phase", state.phase() == PARKED, else !state.is_live()),
        )
    }

    /// The caller knows that no slot holds the entry. A clone is counted before its slot is
    /// cleared, so reading the count after the slots misses no holder.
    fn claim(&self, is_ready: impl Fn(State) -> bool) -> bool {
        let is_held = |state: State| step!("look at the count", state.has_holders(), else false);
        let free =
            |state: State| (is_ready(state) && !is_held(state)).then(|| state.with_phase(FREE));
        self.0.fetch_update(AcqRel, Acquire, |state| free(State(state))).is_ok()
    }

    /// Applies `change` atomically, and returns the state before it.
    #[inline]
    fn update(&self, change: impl Fn(State) -> Option<u64>) -> Option<State> {
        self.0.fetch_update(SeqCst, Acquire, |state| change(State(state))).ok().map(State)
    }
}
