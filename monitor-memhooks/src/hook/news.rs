//! What has come into the process since its code was last surveyed: new code, and rings of
//! io_uring. The hooks write it on the event path, where they only record.
//!
//! New code may make calls that nobody hears, from the moment at which it is mapped. Most makes
//! none, so no entry is retired for it here. Instead hits leave their quickest path until one of
//! them, or a miss, has had the code read.

use monitor_core::support::Doubt;
use mrcache_process::heap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

const ROOM: usize = 256;

/// The start of each new mapping of code. An unused place holds zero.
static STARTS: [AtomicUsize; ROOM] = [const { AtomicUsize::new(0) }; _];
static HAS_OVERFLOWED: AtomicBool = AtomicBool::new(false);
static HAS_MADE_RING: AtomicBool = AtomicBool::new(false);
/// Counts the news. The code that was there before the hooks is the first.
static COUNT: AtomicU64 = AtomicU64::new(1);
/// The count up to which all news has been dealt with.
static SURVEYED: AtomicU64 = AtomicU64::new(0);
static DOUBT: Doubt = Doubt::new();

#[inline(never)]
pub(super) fn on_code_mapped(start: usize) {
    if !STARTS.iter().any(|place| place.compare_exchange(0, start, SeqCst, SeqCst).is_ok()) {
        HAS_OVERFLOWED.store(true, SeqCst);
    }
    announce();
}

#[inline(never)]
pub(super) fn on_ring_made() {
    // Only the first ring is news, but no ring may be used before that news is out.
    static IS_ANNOUNCED: AtomicBool = AtomicBool::new(false);
    if !IS_ANNOUNCED.load(SeqCst) {
        HAS_MADE_RING.store(true, SeqCst);
        announce();
        IS_ANNOUNCED.store(true, SeqCst);
    }
}

fn announce() {
    COUNT.fetch_add(1, SeqCst);
    DOUBT.raise();
}

/// Whether all news has been dealt with.
#[inline]
pub(crate) fn is_surveyed() -> bool {
    SURVEYED.load(SeqCst) == COUNT.load(SeqCst)
}

/// Whether hits are waiting for a survey.
#[inline]
pub(crate) fn holds_up_hits() -> bool {
    DOUBT.is_raised()
}

/// The news that one survey has to deal with.
pub(crate) struct News {
    starts: Option<Vec<usize>>,
}

impl News {
    /// Where each new mapping of code starts, or `None` if there was no room to record them all.
    pub(crate) fn code(&self) -> Option<impl Iterator<Item = usize> + Clone> {
        Some(self.starts.as_ref()?.iter().copied())
    }

    /// Whether the hooks have ever heard the making of a ring that can give advice.
    pub(crate) fn has_ring(&self) -> bool {
        HAS_MADE_RING.load(SeqCst)
    }
}

/// Hands the news to `survey`, which says whether it has finished, and then lets hits go on. So
/// unless the survey has cleared all that is new, it must have retired every entry. Callers take
/// turns.
pub(crate) fn deal_with(survey: impl FnOnce(&News) -> bool) {
    DOUBT.resolve(|| {
        let count = COUNT.load(SeqCst);
        let starts = STARTS.iter().map(|place| place.swap(0, SeqCst)).filter(|&start| start != 0);
        let (starts, has_overflowed) = (heap::collect(starts), HAS_OVERFLOWED.swap(false, SeqCst));
        if survey(&News { starts: starts.ok().filter(|_| !has_overflowed) }) {
            SURVEYED.store(count, SeqCst);
        }
    });
}
