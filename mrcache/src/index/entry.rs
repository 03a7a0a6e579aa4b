//! An entry, and the one word that holds its state. Used on the event path: nothing here
//! allocates, locks, waits or panics.
//!
//! ```text
//! Free -> Placeholder -> Live -> Queued <-> Parked -> Free
//!             |
//!        (Spoiled) -> (Uncached) -> Free
//! ```
//!
//! An entry's memory is reused, and readers find it without a lock. So its range may be trusted
//! only by a reader that holds the entry and has then seen it live.

use crate::Access;
use crate::base::barrier;
use crate::base::list::Linked;
use crate::base::sync::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::engine::details::Details;
use crate::watch::Check;
use monitor_core::AddrRange;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

// The state, from the low bits up: rights, phase, care, check, count of holders, life number.
// So its low byte equals the rights exactly when the entry is live and needs no care.
const RIGHTS: u64 = 0b1111;
const PHASE: u64 = 0b111 << 4;
/// A hit must ask a monitor, or pass a real fence. The quick paths do neither.
const CARE: u64 = 1 << 7;
const CHECK_SHIFT: u32 = 8;
const ONE_HOLDER: u64 = 1 << 11;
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
    pub(crate) fn is_parked(self) -> bool {
        self.phase() == PARKED
    }

    #[inline]
    pub(crate) fn can_retire(self) -> bool {
        matches!(self.phase(), LIVE | PLACEHOLDER)
    }

    pub(crate) fn is_retired(self) -> bool {
        matches!(self.phase(), QUEUED | PARKED)
    }

    #[inline]
    pub(crate) fn has_holders(self) -> bool {
        self.0 & HOLDERS != 0
    }

    /// Whether the quick paths may have been used on the entry in this life.
    pub(crate) fn was_ever_quick(self) -> bool {
        self.0 & CARE == 0
    }

    /// Whether a release has nothing more to do.
    #[inline]
    pub(crate) fn is_quick(self) -> bool {
        self.0 & (PHASE | CARE) == LIVE
    }

    #[inline]
    pub(crate) fn access(self) -> Access {
        Access::from_bits((self.0 & RIGHTS) as u32).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn check(self) -> Check {
        match self.0 >> CHECK_SHIFT & 0b111 {
            0 => Check::Nothing,
            1 => Check::Backup,
            2 => Check::Sole,
            3 => Check::File,
            _ => Check::Device,
        }
    }

    #[inline]
    fn with_holder(self) -> u64 {
        if self.0 & HOLDERS == HOLDERS { self.0 } else { self.0 + ONE_HOLDER }
    }
}

/// What the releaser of a handle must do next.
#[must_use]
pub(crate) enum Duty {
    /// The entry is retired and now queued: hand it to a reclaimer.
    Enqueue,
    /// That was the last handle of an uncached registration: deregister it.
    Deregister,
}

/// One cache line. An entry that has never been used is in no table, so its phase does not matter.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Entry {
    state: AtomicU64,
    pub(crate) details: Details,
    start: AtomicUsize,
    end: AtomicUsize,
    link: AtomicPtr<Entry>,
}

// Compiled into C programs by `mrcache.h`, as are the tags of a hold and the place of the key.
const _: () = assert!(std::mem::offset_of!(Entry, state) == 0 && PHASE | CARE == 0xf0 && LIVE == 0);

impl Linked for Entry {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.link
    }
}

impl Entry {
    #[inline]
    pub(crate) fn state(&self) -> State {
        State(self.state.load(Acquire))
    }

    /// Nonsense, but harmless, while the entry is being reused.
    #[inline]
    pub(crate) fn range(&self) -> AddrRange {
        let start = self.start.load(Relaxed);
        AddrRange::saturating(start, self.end.load(Relaxed).wrapping_sub(start))
    }

    /// The state, if the entry is live, has exactly these rights and contains the range.
    #[inline]
    pub(crate) fn serves(&self, range: AddrRange, access: Access) -> Option<State> {
        let state = self.state();
        (state.is_live() && state.access() == access && self.range().contains(range))
            .then_some(state)
    }

    /// Whether it [`serves`](Self::serves) `len` bytes at `start`, and needs no care. That also
    /// shows that they do not wrap.
    #[inline]
    pub(crate) fn serves_at_once(&self, start: usize, len: usize, access: Access) -> bool {
        self.state().0 as u8 == access.bits() as u8
            && self.start.load(Relaxed) <= start
            && self.end.load(Relaxed).checked_sub(start).is_some_and(|room| len <= room)
    }

    /// Makes a free entry a placeholder, with the caller as its one counted holder.
    pub(crate) fn begin(&self, range: AddrRange, access: Access, check: Check) {
        self.start.store(range.start(), Relaxed);
        self.end.store(range.end(), Relaxed);
        let life = (self.state.load(Relaxed) & !(ONE_LIFE - 1)).wrapping_add(ONE_LIFE);
        let is_quick = check.is_quick() && barrier::is_asymmetric();
        let kind = u64::from(access.bits()) | (check as u64) << CHECK_SHIFT;
        self.state.store(
            life | ONE_HOLDER | kind | if is_quick { 0 } else { CARE } | PLACEHOLDER,
            Release,
        );
    }

    /// Makes a placeholder live, unless an event has hit it. Publishes the key, and the slot
    /// that takes over from the caller's count if it `is_in_slot`.
    #[inline]
    pub(crate) fn go_live(&self, is_in_slot: bool) -> bool {
        let count = if is_in_slot { ONE_HOLDER } else { 0 };
        self.update(|state| state.is_placeholder().then(|| state.with_phase(LIVE) - count))
            .is_some()
    }

    /// Keeps a placeholder, spoiled or not, for its one request.
    pub(crate) fn go_uncached(&self) {
        self.state.store(self.state().with_phase(UNCACHED), Release);
    }

    /// Ends the life of an entry that only the caller has.
    pub(crate) fn end(&self) {
        self.state.store(self.state().with_phase(FREE), Release);
    }

    /// Retires a live entry or spoils a placeholder, if it overlaps `range`. On `true` the entry
    /// has become queued, and the caller must hand it to a reclaimer.
    pub(crate) fn retire(&self, range: AddrRange) -> bool {
        // The life number makes the exchange fail if the range that we read was another life's.
        let before = self.update(|state| match state.phase() {
            LIVE if self.range().overlaps(range) => Some(state.with_phase(QUEUED)),
            PLACEHOLDER if self.range().overlaps(range) => Some(state.with_phase(SPOILED)),
            _ => None,
        });
        before.is_some_and(State::is_live)
    }

    /// Takes a counted hold if the entry is live. The caller must then recheck what it holds.
    pub(crate) fn hold_if_live(&self) -> bool {
        self.update(|state| state.is_live().then(|| state.with_holder())).is_some()
    }

    /// Adds a counted hold to an entry that the caller holds.
    pub(crate) fn hold_again(&self) {
        self.update(|state| Some(state.with_holder()));
    }

    /// Gives up a counted hold.
    pub(crate) fn release_count(&self) -> Option<Duty> {
        let is_last = |state: State| state.0 & HOLDERS == ONE_HOLDER;
        let before = self.update(|state| match state.phase() {
            _ if state.0 & HOLDERS == HOLDERS => None,
            PARKED if is_last(state) => Some(state.with_phase(QUEUED) - ONE_HOLDER),
            _ => Some(state.0 - ONE_HOLDER),
        })?;
        match before.phase() {
            PARKED if is_last(before) => Some(Duty::Enqueue),
            UNCACHED if is_last(before) => Some(Duty::Deregister),
            _ => None,
        }
    }

    /// Follows the clearing of a slot. The entry may be in a later life by now; queueing that
    /// one only costs a reclaimer a look.
    pub(crate) fn queue_again(&self) -> Option<Duty> {
        let unheld = |state: State| state.is_parked() && !state.has_holders();
        self.update(|state| unheld(state).then(|| state.with_phase(QUEUED))).map(|_| Duty::Enqueue)
    }

    /// Parks a queued entry that the caller has taken off its list. Returns the state that
    /// [`claim`](Self::claim) must find.
    pub(crate) fn park(&self) -> State {
        State((self.state.fetch_add(PARKED - QUEUED, SeqCst) + (PARKED - QUEUED)) & !HOLDERS)
    }

    /// Takes a parked entry for good, unless it has a counted holder or has been queued again.
    /// The caller has found it in no slot. A clone is counted before its slot is cleared, so
    /// reading the count after the slots misses no holder.
    pub(crate) fn claim(&self, parked: State) -> bool {
        self.state.compare_exchange(parked.0, parked.with_phase(FREE), AcqRel, Relaxed).is_ok()
    }

    /// Applies `change` atomically, and returns the state before it.
    #[inline]
    fn update(&self, change: impl Fn(State) -> Option<u64>) -> Option<State> {
        self.state.fetch_update(SeqCst, Acquire, |state| change(State(state))).ok().map(State)
    }
}
