//! What the caches of a process have done, added up.

use super::advice::Advice;
use crate::{Counters, PeerCounts};
use mrcache_process::heap;
use mrcache_watch::UncachedReason;
use std::fmt::Display;
use std::time::Duration;

/// One cache's counts, and the limits under which it made them.
#[derive(Clone, Copy)]
pub struct Standing {
    /// What it has done.
    pub counters: Counters,
    /// Its bound on idle entries.
    pub max_entries: usize,
    /// Its bound on idle bytes.
    pub max_bytes: usize,
}

/// The sums of the counters that the report shows.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    /// The caches that have had a request.
    pub(super) caches: u64,
    pub(super) hits: u64,
    pub(super) misses: u64,
    pub(super) evictions: u64,
    pub(super) invalidations: u64,
    pub(super) uncached: [u64; UncachedReason::ALL.len()],
    /// The highest peak of any one cache. Peaks do not add up, as they come at different times.
    pub(super) peak_pinned_bytes: u64,
    /// The time that the caches know to have spent registering.
    in_caches: Duration,
    pub(super) verbs_registrations: u64,
    pub(super) in_verbs: Duration,
}

impl Sums {
    /// Not every peer's cache can be timed, and not every registration goes through libibverbs.
    pub(super) fn registering(&self) -> Duration {
        self.in_caches.max(self.in_verbs)
    }
}

#[derive(Default)]
pub(super) struct Totals {
    sums: Sums,
    has_cache: bool,
    monitors: Vec<&'static str>,
    /// The advice that would have saved any one cache the most registrations.
    advice: Option<Advice>,
    for_peer: Option<&'static str>,
    /// Why memory was last found unwatchable.
    unwatchable: Option<&'static str>,
}

impl Totals {
    pub(super) fn add(&mut self, cache: Standing) {
        let (sums, counters) = (&mut self.sums, cache.counters);
        sums.caches += u64::from(counters.misses > 0);
        sums.hits += counters.hits;
        sums.misses += counters.misses;
        sums.evictions += counters.evictions;
        sums.invalidations += counters.invalidations;
        for (sum, reason) in sums.uncached.iter_mut().zip(UncachedReason::ALL) {
            *sum += counters.uncached(*reason);
        }
        sums.peak_pinned_bytes = sums.peak_pinned_bytes.max(counters.peak_pinned_bytes);
        sums.in_caches += counters.registering;
        let advice = Advice::best(&counters, cache.max_entries, cache.max_bytes, self.unwatchable);
        self.consider(advice);
        self.has_cache = true;
    }

    pub(super) fn add_peer(&mut self, counts: PeerCounts) {
        let sums = &mut self.sums;
        sums.hits += counts.hits.unwrap_or(0);
        sums.misses += counts.registrations;
        sums.invalidations += counts.invalidations;
        sums.uncached[UncachedReason::Unwatchable as usize] += counts.unwatchable;
        sums.in_caches += counts.registering.unwrap_or_default();
        self.consider(Advice::best_for_peer(counts, self.unwatchable));
    }

    pub(super) fn add_verbs_registration(&mut self, took: Duration) {
        self.sums.verbs_registrations += 1;
        self.sums.in_verbs += took;
    }

    fn consider(&mut self, advice: Option<Advice>) {
        self.advice = self.advice.into_iter().chain(advice).max_by_key(Advice::saving);
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_cache && self.sums.verbs_registrations == 0
    }

    pub(super) fn add_monitor(&mut self, name: &'static str) {
        if !self.monitors.contains(&name) {
            // Without memory the report lacks the name.
            let _ = heap::push(&mut self.monitors, name);
        }
    }

    pub(super) fn note_unwatchable(&mut self, why: &'static str) {
        self.unwatchable = Some(why);
    }

    pub(super) fn sums(&self) -> Sums {
        self.sums
    }

    pub(super) fn monitors(&self) -> &[&'static str] {
        &self.monitors
    }

    pub(super) fn advise_for_peer(&mut self, advice: &'static str) {
        self.for_peer.get_or_insert(advice);
    }

    pub(super) fn advice(&self) -> Option<&dyn Display> {
        match (&self.for_peer, &self.advice) {
            (Some(advice), _) => Some(advice),
            (None, Some(advice)) => Some(advice),
            (None, None) => None,
        }
    }
}
