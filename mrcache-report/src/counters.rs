//! What a cache has done.

use mrcache_watch::UncachedReason;
use std::time::Duration;

/// A cache's counts since it was opened, or since the fork that made this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests served by a registration that was already there.
    pub hits: u64,
    /// Requests that went to the registrar, the uncached and the failed ones included.
    pub misses: u64,
    /// Misses whose registration was widened to take in overlapping entries.
    pub merges: u64,
    /// Entries retired to make room.
    pub evictions: u64,
    /// Entries retired by an event or by `Cache::invalidate`.
    pub invalidations: u64,
    /// Deregistrations that failed or panicked.
    pub failed_deregistrations: u64,
    /// Registrations that exist or are being made: cached, retired but not yet reclaimed, and uncached.
    pub registrations: u64,
    /// The sum of their lengths.
    pub pinned_bytes: u64,
    /// The most that `pinned_bytes` has been.
    pub peak_pinned_bytes: u64,
    /// The time that threads have spent inside the registrar's `register`, added up.
    pub registering: Duration,
    /// The most that `registrations` has been.
    pub(crate) peak_registrations: u64,
    uncached: [u64; UncachedReason::ALL.len()],
}

impl Counters {
    /// Requests served uncached for `reason`.
    pub fn uncached(&self, reason: UncachedReason) -> u64 {
        self.uncached[reason as usize]
    }

    /// Called before `pinned_bytes` falls, unless that is because a registration has failed.
    #[doc(hidden)]
    pub fn note_peak(&mut self) {
        self.peak_pinned_bytes = self.peak_pinned_bytes.max(self.pinned_bytes);
        self.peak_registrations = self.peak_registrations.max(self.registrations);
    }

    #[doc(hidden)]
    pub fn count_uncached(&mut self, reason: UncachedReason) {
        self.uncached[reason as usize] += 1;
    }
}
