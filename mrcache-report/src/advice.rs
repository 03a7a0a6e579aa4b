//! Choosing the one setting that would have saved a cache the most registrations.

use crate::{Counters, PeerCounts};
use mrcache_process::{lock_limit, secure_variable};
use mrcache_watch::UncachedReason;
use std::fmt;

/// A smaller saving is not worth the memory that keeping freed blocks costs.
const LEAST_SAVING: u64 = 16;

/// The value of `GLIBC_TUNABLES` under which `malloc` returns no freed block to the kernel.
pub const KEEP_FREED_TUNABLES: &str =
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x10000000000";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    MaxEntries(usize),
    MaxBytes(usize),
    LockLimit(usize),
    Monitors,
    /// The monitor's own words.
    Watch(&'static str),
    KeepFreed,
}

/// A remedy, and how many registrations it could have saved at best.
#[derive(Clone, Copy)]
pub(super) struct Advice {
    remedy: Remedy,
    saving: u64,
}

impl Advice {
    pub(super) fn best(
        counters: &Counters,
        max_entries: usize,
        max_bytes: usize,
        unwatchable: Option<&'static str>,
    ) -> Option<Self> {
        let crowded_out = counters.evictions + counters.uncached(UncachedReason::OverLimit);
        Self::most_saving([
            (binding_limit(counters, max_entries, max_bytes, lock_limit()), crowded_out),
            (Some(Remedy::Monitors), counters.uncached(UncachedReason::NoMonitor)),
            (unwatchable.map(Remedy::Watch), counters.uncached(UncachedReason::Unwatchable)),
            keep_freed(
                counters.invalidations,
                counters.misses.saturating_sub(counters.uncached(UncachedReason::Requested)),
                counters.peak_registrations,
            ),
        ])
    }

    pub(super) fn best_for_peer(
        counts: PeerCounts,
        unwatchable: Option<&'static str>,
    ) -> Option<Self> {
        Self::most_saving([
            (unwatchable.map(Remedy::Watch), counts.unwatchable),
            keep_freed(counts.invalidations, counts.registrations, counts.peak_registrations),
        ])
    }

    fn most_saving<const N: usize>(candidates: [(Option<Remedy>, u64); N]) -> Option<Self> {
        let advice = |(remedy, saving): (Option<_>, _)| Some(Self { remedy: remedy?, saving });
        candidates
            .into_iter()
            .filter_map(advice)
            .filter(|it| it.saving > 0)
            .max_by_key(Self::saving)
    }

    pub(super) fn saving(&self) -> u64 {
        self.saving
    }
}

/// It helps if most registrations are of buffers that came after others had been unmapped. Those
/// that existed at the same time are needed anyway.
fn keep_freed(invalidations: u64, registrations: u64, at_once: u64) -> (Option<Remedy>, u64) {
    let tunables = secure_variable(c"GLIBC_TUNABLES").unwrap_or_default();
    let is_in_force = tunables.to_str().is_ok_and(|it| it.contains(KEEP_FREED_TUNABLES));
    let saving = invalidations.min(registrations.saturating_sub(at_once));
    let helps = saving >= LEAST_SAVING.max(registrations / 2) && !is_in_force;
    (helps.then_some(Remedy::KeepFreed), saving)
}

/// The limit that the cache came nearest to. If it was near none, the registrar ran out of room.
fn binding_limit(
    counters: &Counters,
    max_entries: usize,
    max_bytes: usize,
    lock_limit: Option<usize>,
) -> Option<Remedy> {
    let share = |used: u64, limit: usize| used as f64 / limit.max(1) as f64;
    let of_bytes = share(counters.peak_pinned_bytes, max_bytes);
    if of_bytes >= share(counters.registrations, max_entries).max(0.5) {
        // The default of `max_bytes` follows the lock limit, so then that is the one to raise.
        let lock_limit = lock_limit.filter(|limit| limit / 2 <= max_bytes);
        Some(lock_limit.map_or(Remedy::MaxBytes(max_bytes), Remedy::LockLimit))
    } else if counters.misses > max_entries as u64 {
        Some(Remedy::MaxEntries(max_entries))
    } else {
        lock_limit.map(Remedy::LockLimit)
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.remedy {
            Remedy::MaxEntries(now) => {
                write!(f, "raise max_entries (MRCACHE_MAX_ENTRIES), which is {now}")
            }
            Remedy::MaxBytes(now) => {
                write!(f, "raise max_bytes (MRCACHE_MAX_BYTES), which is {now}")
            }
            Remedy::LockLimit(now) => write!(f, "raise `ulimit -l`, which is {}", now >> 10),
            Remedy::Monitors => f.write_str(
                "let a monitor run (MRCACHE_MONITORS=auto); mrcache-info says which can start",
            ),
            Remedy::Watch(why) => write!(f, "some memory was not cached: {why}"),
            Remedy::KeepFreed => write!(
                f,
                "buffers are often unmapped; if they come from glibc's malloc, use \
                 `mrcache-run --keep-freed` or set GLIBC_TUNABLES={KEEP_FREED_TUNABLES}",
            ),
        }?;
        write!(f, "; that could save up to {} registrations", self.saving)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_to_raise_is_the_one_that_the_cache_came_nearest_to() {
        let limit = |registrations, peak_pinned_bytes, misses, lock_limit| {
            let mut counters = Counters::default();
            (counters.registrations, counters.misses) = (registrations, misses);
            counters.peak_pinned_bytes = peak_pinned_bytes;
            binding_limit(&counters, 100, 1000, lock_limit)
        };
        assert_eq!(limit(100, 700, 500, None), Some(Remedy::MaxEntries(100)));
        assert_eq!(limit(70, 1000, 500, None), Some(Remedy::MaxBytes(1000)));
        assert_eq!(limit(70, 1000, 500, Some(9000)), Some(Remedy::MaxBytes(1000)));
        assert_eq!(limit(70, 1000, 500, Some(2000)), Some(Remedy::LockLimit(2000)));
        // This cache was flushed before the report.
        assert_eq!(limit(0, 100, 500, None), Some(Remedy::MaxEntries(100)));
        assert_eq!(limit(10, 100, 50, None), None);
    }
}
