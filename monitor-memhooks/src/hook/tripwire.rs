//! Noticing at once that the hooks may have been bypassed. On the event path: it only records.
//!
//! The guard is looked at only on a miss, and a cache may go on hitting for ever. So whatever
//! may bring unhooked code into use retires every entry, which makes the next request a miss.

use super::patches;
use crate::sys::kernel::Outcome;
use monitor_core::{AddrRange, Event, notify};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Rises before and after each change that may take a patch away. The guard holds only while it
/// stands still.
static TRIPS: AtomicU64 = AtomicU64::new(0);
static HAS_LOST_PATCHES: AtomicBool = AtomicBool::new(false);

/// Another patcher makes libc writable before it writes, and read-only again afterwards.
#[inline(never)]
pub(super) fn on_protection_change(range: AddrRange) {
    if patches::is_resident(range) {
        trip();
    }
}

/// Makes a call that puts other pages in the place of those in `range`.
#[inline(always)]
pub(super) fn around_replacing(range: AddrRange, proceed: &mut dyn FnMut() -> Outcome) -> Outcome {
    let is_patched = patches::first_in(range).is_some();
    let lose = || {
        if is_patched {
            HAS_LOST_PATCHES.store(true, Release);
            trip();
        }
    };
    lose();
    let outcome = proceed();
    lose();
    outcome
}

/// Whether patched pages have been replaced since this was last asked.
pub(crate) fn has_lost_patches() -> bool {
    HAS_LOST_PATCHES.swap(false, Acquire)
}

fn trip() {
    TRIPS.fetch_add(1, Release);
    notify(Event::ANYTHING);
}

#[inline]
pub(crate) fn trips() -> u64 {
    TRIPS.load(Acquire)
}
