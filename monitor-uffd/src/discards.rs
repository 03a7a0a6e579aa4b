//! Which pages a discard may be about to drop. [`note`] is on the event path.
//!
//! The kernel sends a discard's event first and drops the pages afterwards, and never says when.
//! Whoever pins them in between gets pages that go with no further event. The program does not ask
//! for pages that it is discarding, but a cache may round a neighbour's request out over them.
//!
//! So a discard counts as under way until three things hold. Its thread has resumed, as the kernel
//! says that no change is pending. It has had [`MARGIN_MS`] for the few instructions from there to the
//! lock of the mappings. And we have had that lock since, which it keeps while it drops the pages.
//! The kernel shows nothing of the stretch between the first and the last, so only time can cover it.

use monitor_core::{AddrRange, page_size};
use mrcache_process::outwait_forks;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const MARGIN_MS: u64 = 200;

/// When each page was last discarded. Many pages share a place, which errs on the safe side.
static DISCARDED_AT: [AtomicU64; 2048] = [const { AtomicU64::new(0) }; _];
/// Every discard until this time is over.
static OVER_UNTIL: AtomicU64 = AtomicU64::new(0);

/// The reader calls it before it publishes the event.
pub(crate) fn note(pages: AddrRange) {
    let now = now_ms();
    places(pages).for_each(|place| place.store(now, Relaxed));
}

/// Whether a discard that has been published may have yet to drop some of `pages`.
pub(crate) fn is_under_way(pages: AddrRange, is_change_pending: impl FnOnce() -> bool) -> bool {
    let latest = places(pages).map(|place| place.load(SeqCst)).max().unwrap_or(0);
    if latest <= OVER_UNTIL.load(SeqCst) {
        return false;
    }
    let long_ago = now_ms().saturating_sub(MARGIN_MS);
    if latest > long_ago || is_change_pending() {
        return true;
    }
    outwait_forks(); // It takes the lock of the mappings.
    OVER_UNTIL.fetch_max(long_ago, SeqCst);
    false
}

fn places(pages: AddrRange) -> impl Iterator<Item = &'static AtomicU64> {
    let numbers = pages.start() / page_size()..pages.end().div_ceil(page_size());
    numbers.take(DISCARDED_AT.len()).map(|page| &DISCARDED_AT[page % DISCARDED_AT.len()])
}

fn now_ms() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only the structure.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}
