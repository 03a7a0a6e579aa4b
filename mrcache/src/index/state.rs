//! The one word that holds an entry's state, and every change that it can undergo. Used on the
//! event path: nothing here allocates, locks, waits or panics.
//!
//! ```text
//! Free -> Placeholder -> Live -> Queued <-> Parked -> Free
//!             |           |        |
//!             |           +--------+----------------> Free
//!        (Spoiled) -> (Uncached) -> Free
//! ```
//!
//! A live entry is *warm* or *chilled*. Only a warm one may be held through a slot. A hit on a
//! chilled one adds to its count of holders, and takes one off its chill in the same exchange. So
//! the chill tells eviction which entries have been hit, at no cost to the hits on warm ones.

use crate::base::sync::{AtomicU64, CHILL, step};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

// The fields of the word, from the low bits up. Its low byte is zero exactly when the entry is
// live, warm, and needs no care.
const CHILL_LEFT: u64 = 0b1111;
const PHASE: u64 = 0b111 << 4;
/// A hit must ask a monitor, or pass a real fence. The quick paths do neither.
const CARE: u64 = 1 << 7;
/// The entry does not count against the limits, so its last counted release must be reported.
const SPARED: u64 = 1 << 8;
/// Hits leave the last of the chill, so that every hold of the entry is counted.
const FROZEN: u64 = 1 << 9;
const ONE_HOLDER: u64 = 1 << 10;
const ONE_LIFE: u64 = 1 << 37;
/// A count that reaches this stays there, and the entry is leaked.
const HOLDERS: u64 = ONE_LIFE - ONE_HOLDER;

const LIVE: u64 = 0;
const FREE: u64 = 1 << 4;
/// In the table, and being registered.
const PLACEHOLDER: u64 = 2 << 4;
/// A placeholder that an event has hit.
const SPOILED: u64 = 3 << 4;
/// Retired, and on its way to a reclaimer.
const QUEUED: u64 = 4 << 4;
/// Retired and on no list. Whoever releases it queues it again.
const PARKED: u64 = 5 << 4;
/// Registered for one request, and held by count alone.
const UNCACHED: u64 = 6 << 4;

// `mrcache.h` compiles this test into C programs.
const _: () = assert!(PHASE | CARE == 0xf0 && LIVE == 0 && CHILL <= CHILL_LEFT);

/// How hits are to hold a new entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Warmth {
    /// Through slots.
    Warm,
    /// By count, until they have warmed it.
    Chilled,
    /// By count, until it is thawed.
    Frozen,
}

/// What the releaser of a handle must do next.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum Duty {
    /// The entry is retired and now queued: hand it to a reclaimer.
    Enqueue,
    /// That was the last count on an entry that was spared because it was held: have it count
    /// against the limits again.
    Report,
    /// That was the last handle of an uncached registration: deregister it.
    Deregister,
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

    pub(crate) fn is_placeholder(self) -> bool {
        self.phase() == PLACEHOLDER
    }

    #[inline]
    pub(crate) fn can_retire(self) -> bool {
        matches!(self.phase(), LIVE | PLACEHOLDER)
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
    pub(crate) fn is_spared(self) -> bool {
        self.0 & SPARED != 0
    }

    #[inline]
    pub(crate) fn is_warm(self) -> bool {
        self.0 & CHILL_LEFT == 0
    }

    #[inline]
    pub(crate) fn is_frozen(self) -> bool {
        self.0 & FROZEN != 0
    }

    /// Whether it has been hit since it was last chilled, or has never been chilled.
    #[inline]
    pub(crate) fn was_used(self) -> bool {
        self.0 & CHILL_LEFT != CHILL
    }

    /// Whether the quick paths keep off the entry throughout this life.
    #[inline]
    pub(crate) fn needs_care(self) -> bool {
        self.0 & CARE != 0
    }

    /// Whether it is live and warm, and needs no care.
    #[inline]
    pub(super) fn allows_quick_hit(self) -> bool {
        self.0 as u8 == 0
    }

    /// Whether the release of a slot has nothing more to do.
    #[inline]
    pub(super) fn allows_quick_release(self) -> bool {
        self.0 & (PHASE | CARE) == LIVE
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

    /// Makes a free entry a placeholder, with the caller as its one counted holder.
    pub(super) fn begin(&self, warmth: Warmth, needs_care: bool) {
        let life = (self.0.load(Relaxed) & !(ONE_LIFE - 1)).wrapping_add(ONE_LIFE);
        let chill = match warmth {
            Warmth::Warm => 0,
            Warmth::Chilled => CHILL,
            Warmth::Frozen => CHILL | FROZEN,
        };
        let care = if needs_care { CARE } else { 0 };
        self.0.store(life | ONE_HOLDER | care | PLACEHOLDER | chill, Release);
    }

    /// Makes a placeholder live, unless an event has hit it. This publishes the key.
    #[inline]
    pub(crate) fn go_live(&self) -> bool {
        let is_intact = |state: State| step!("miss's recheck", state.is_placeholder(), else true);
        self.update(|state| is_intact(state).then(|| state.with_phase(LIVE))).is_some()
    }

    /// Keeps a placeholder, spoiled or not, for its one request.
    pub(crate) fn go_uncached(&self) {
        self.update(|state| Some(state.with_phase(UNCACHED)));
    }

    /// Ends the life of an entry that only the caller has.
    pub(crate) fn end(&self) {
        self.0.store(self.read().with_phase(FREE), Release);
    }

    /// Retires a live entry or spoils a placeholder, if it `is_affected`. On `true` the entry has
    /// become queued, and the caller must hand it to a reclaimer.
    #[inline]
    pub(super) fn retire(&self, is_affected: impl Fn() -> bool) -> bool {
        // The life number makes the exchange fail if the answer was about another life.
        let before = self.update(|state| match state.phase() {
            LIVE if is_affected() => Some(state.with_phase(QUEUED)),
            PLACEHOLDER if is_affected() => Some(state.with_phase(SPOILED)),
            _ => None,
        });
        before.is_some_and(State::is_live)
    }

    /// Takes a counted hold if the entry is live, and warms it a little.
    #[inline]
    pub(super) fn hold_if_live(&self) -> bool {
        let warming = |state: State| u64::from(state.0 & CHILL_LEFT > u64::from(state.is_frozen()));
        self.update(|state| state.is_live().then(|| state.with_holder() - warming(state))).is_some()
    }

    /// Takes a counted hold if the entry is live or a placeholder. The caller has the cache's lock.
    pub(crate) fn hold_if_listed(&self) -> bool {
        self.update(|state| state.can_retire().then(|| state.with_holder())).is_some()
    }

    /// Adds a counted hold to an entry that the caller holds.
    pub(super) fn hold_again(&self) {
        self.update(|state| Some(state.with_holder()));
    }

    /// Gives up a counted hold.
    #[inline]
    pub(super) fn release_count(&self) -> Option<Duty> {
        let is_last = |state: State| state.0 & HOLDERS == ONE_HOLDER;
        let before = self.update(|state| match state.phase() {
            _ if state.0 & HOLDERS == HOLDERS => None,
            _ if !is_last(state) => Some(state.0 - ONE_HOLDER),
            PARKED => Some(state.with_phase(QUEUED) - ONE_HOLDER),
            _ => Some((state.0 & !SPARED) - ONE_HOLDER),
        });
        match before.filter(|before| is_last(*before))? {
            before if before.phase() == PARKED => Some(Duty::Enqueue),
            before if before.phase() == UNCACHED => Some(Duty::Deregister),
            before => (before.is_live() && before.0 & SPARED != 0).then_some(Duty::Report),
        }
    }

    /// Follows the clearing of a slot. The entry may be in a later life by now; queueing that
    /// one only costs a reclaimer a look.
    pub(super) fn queue_again(&self) -> Option<Duty> {
        let unheld = |state: State| state.phase() == PARKED && !state.has_holders();
        self.update(|state| unheld(state).then(|| state.with_phase(QUEUED))).map(|_| Duty::Enqueue)
    }

    /// Asks for a [`Duty::Report`] from the last counted holder. Returns `false` if there is none.
    pub(crate) fn spare(&self) -> bool {
        self.update(|state| state.has_holders().then_some(state.0 | SPARED)).is_some()
    }

    /// Lets hits warm the entry.
    #[inline]
    pub(crate) fn thaw(&self) {
        self.update(|state| state.is_frozen().then_some(state.0 & !FROZEN));
    }

    /// Chills the entry in full, and returns whether it was warm.
    pub(super) fn chill(&self) -> bool {
        let chilled = |state: State| state.was_used().then_some(state.0 & !CHILL_LEFT | CHILL);
        self.update(chilled).is_some_and(State::is_warm)
    }

    /// Parks a queued entry that the caller has taken off its list. Returns whether it has counted
    /// holders, the last of whom will then queue it again.
    pub(super) fn park(&self) -> bool {
        State(self.0.fetch_add(PARKED - QUEUED, SeqCst)).has_holders()
    }

    /// Takes for good a live entry that is chilled and has no counted holder.
    pub(super) fn claim_live(&self) -> bool {
        self.claim(|state| {
            state.is_live() && step!("look at the chill", !state.is_warm(), else true)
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
