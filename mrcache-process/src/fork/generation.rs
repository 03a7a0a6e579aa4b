//! Noticing that this process is the child of a fork.
//!
//! Another thread may have held any lock at the moment of the fork, so a child repairs nothing:
//! it abandons the state that it inherited and builds its own.
//!
//! A *generation* is a number that tells a process from all its ancestors. State that remembers the
//! generation in which it was made can find out with one load whether it was inherited. A hit makes
//! that load anyway, so the word's low bits also count the reasons for which hits must take care.

use super::handlers::arm_fork_detection;
use super::page::PAGE;
use crate::sync::wait_until;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// The bits that are zero in every generation.
const HOLDS: u64 = (1 << 22) - 1;
/// Those of them that count the calls of [`hold_hits`]. The others count the doubts.
const DELIVERIES: u64 = (1 << 11) - 1;
const ONE_DOUBT: u64 = DELIVERIES + 1;
const DOUBTS: u64 = HOLDS & !DELIVERIES;

/// A number, never 0, that no ancestor of this process had. Not for the event path.
pub fn generation() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    // Whoever must know of a failure has called this and checked.
    let _ = arm_fork_detection();
    let current = &PAGE.generation.0;
    if current.load(Relaxed) & !HOLDS == 0 {
        PAGE.pid.store(std::process::id(), Relaxed);
        let fresh = (LAST.fetch_add(1, Relaxed) + 1) * (HOLDS + 1);
        let take = |word| (word & !HOLDS == 0).then_some(word | fresh);
        let _ = current.fetch_update(Relaxed, Relaxed, take);
    }
    current.load(Relaxed) & !HOLDS
}

/// Whether `generation` was taken in this process. It is one load, and safe on the event path.
#[inline]
pub fn is_generation(generation: u64) -> bool {
    PAGE.generation.0.load(Relaxed) & !HOLDS == generation
}

/// As [`is_generation`], and `false` during [`hold_hits`] or a [`Doubt`]. What was published
/// during an earlier one is then visible.
#[inline]
pub fn is_generation_at_rest(generation: u64) -> bool {
    PAGE.generation.0.load(Acquire) == generation
}

/// Keeps hits off their quickest path while `deliver` learns of events and publishes them.
///
/// It is for a monitor whose calls return as soon as its thread has read their events, and which
/// says so with `holds_hits`. A hit that begins during `deliver` calls
/// `settle`, which must wait for `deliver` to end, and other hits need not.
///
/// Any number of monitors may be inside at once. It does not allocate, lock or wait.
pub fn hold_hits<T>(deliver: impl FnOnce() -> T) -> T {
    struct Held;
    impl Drop for Held {
        fn drop(&mut self) {
            // The count is zero already in a child that was forked meanwhile.
            let end = |word| (word & DELIVERIES != 0).then(|| word - 1);
            let _ = PAGE.generation.0.fetch_update(Release, Relaxed, end);
        }
    }
    PAGE.generation.0.fetch_add(1, SeqCst);
    let _held = Held;
    deliver()
}

/// Waits, for about a second at most, until [`hold_hits`] is not in force. A call resumes when
/// its event is read, so without this its caller may look before the event is published.
pub fn let_reader_finish() {
    let mut tries = 0..10_000;
    wait_until(|| PAGE.generation.0.load(Acquire) & DELIVERIES == 0 || tries.next().is_none());
}

/// A monitor's suspicion that it may have missed a call, which it cannot look into on the event
/// path. While it is raised, each hit first calls `resolve_doubt`.
///
/// It holds the generation in which it was raised, so a forked child starts without it.
#[derive(Debug, Default)]
pub struct Doubt(AtomicU64);

impl Doubt {
    /// A doubt that is not raised.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Raises it, unless it is raised already. It does not allocate, lock or wait.
    pub fn raise(&self) {
        // The count comes first, so that whoever finds the doubt raised finds hits held as well.
        let ours = PAGE.generation.0.fetch_add(ONE_DOUBT, SeqCst) & !HOLDS;
        // A process without a generation has no cache, and so no hit to hold.
        if ours == 0 || self.0.swap(ours, SeqCst) == ours {
            end_doubt();
        }
    }

    /// Whether it is raised.
    #[inline]
    pub fn is_raised(&self) -> bool {
        let raised_in = self.0.load(SeqCst);
        raised_in != 0 && is_generation(raised_in)
    }

    /// Runs `look`, which publishes whatever may have been missed, and then lets hits go on.
    /// If the doubt is raised again meanwhile, it stays raised.
    pub fn resolve<T>(&self, look: impl FnOnce() -> T) -> T {
        let raised_in = self.0.swap(0, SeqCst);
        let result = look();
        if raised_in != 0 && is_generation(raised_in) {
            end_doubt();
        }
        result
    }
}

fn end_doubt() {
    // The count is zero already in a child that was forked meanwhile.
    let end = |word| (word & DOUBTS != 0).then(|| word - ONE_DOUBT);
    let _ = PAGE.generation.0.fetch_update(Release, Relaxed, end);
}

/// Whether any [`Doubt`] is raised, or is being resolved.
#[inline]
pub fn is_in_doubt() -> bool {
    PAGE.generation.0.load(Acquire) & DOUBTS != 0
}
