//! The answers to libfabric's questions: may a registration be kept, and is a kept one still fresh?
//!
//! libfabric asks them all under the one lock of its caches.

use super::entries::{Changes, Entries, Entry};
use monitor_core::AddrRange;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::{generation, is_generation, lock};
use mrcache_report::{self as report, PeerCounts, State, Status};
use mrcache_watch::{Verdict, Watcher};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

pub(super) struct Feed {
    watcher: Watcher,
    kept: Mutex<Kept>,
    delivering: Mutex<()>,
    changes: Arc<Changes>,
    /// Beyond this many entries, the unused ones are taken for those that libfabric has evicted.
    most_entries: usize,
    /// Whether libfabric has a cache. Before its first, its list of them is not initialised.
    is_started: AtomicBool,
    was_started: AtomicBool,
    generation: u64,
    hits: AtomicU64,
    misses: AtomicU64,
    peak: AtomicU64,
    unwatchable: AtomicU64,
}

#[derive(Default)]
struct Kept {
    entries: Entries,
    /// The range of our last "no". libfabric drops that registration, and from version 2.1 on its next
    /// call says so, which must not count as a second one.
    refused: Option<AddrRange>,
    added_since_expiry: usize,
    /// Whether this libfabric says what it drops, so that no entry needs to expire.
    reports_drops: bool,
}

impl Feed {
    /// `cache_size` is the number of entries that each of libfabric's caches may have.
    pub(super) fn new(watcher: Watcher, cache_size: usize) -> Result<Self, NoMemory> {
        let (kept, is_started, was_started, hits, misses, peak, unwatchable) = Default::default();
        Ok(Self {
            watcher,
            kept,
            delivering: Mutex::new(()),
            changes: heap::arc(Changes::default())?,
            most_entries: cache_size.saturating_mul(4),
            is_started,
            was_started,
            generation: generation(),
            hits,
            misses,
            peak,
            unwatchable,
        })
    }

    /// A forked child may have inherited libfabric's lock, or ours, from a thread that it does not
    /// have. So it tells libfabric nothing, and lets it keep nothing.
    pub(super) fn is_ours(&self) -> bool {
        is_generation(self.generation)
    }

    pub(super) fn is_started(&self) -> bool {
        self.is_started.load(SeqCst)
    }

    /// Returns whether this is the first start.
    pub(super) fn start(&self) -> bool {
        self.is_started.store(true, SeqCst);
        !self.was_started.swap(true, SeqCst)
    }

    pub(super) fn stop(&self) {
        self.is_started.store(false, SeqCst);
    }

    /// Only one thread may call it.
    pub(super) fn wait_for_change(&self) {
        self.changes.wait();
    }

    /// Tells libfabric of the changes so far, or waits for the thread that is doing so. The caller
    /// must not hold libfabric's lock.
    pub(super) fn deliver(&self, notify: impl Fn(AddrRange)) {
        let _alone = self.delivering.lock();
        if !self.changes.take() {
            return;
        }
        // Without memory the entries stay stale, which is safe, until the next change.
        let due = lock(&self.kept).entries.due();
        for mark in due.unwrap_or_default() {
            mark.changed_byte().filter(|_| self.is_started()).inspect(|byte| notify(*byte));
            lock(&self.kept).entries.remove(&mark);
        }
    }

    /// Whether libfabric may keep the registration of `range` that it has just made.
    pub(super) fn watch(&self, range: AddrRange) -> bool {
        if !self.is_ours() {
            return false;
        }
        // A second domain can cache while the first has yet to start the monitor.
        self.is_started.store(true, SeqCst);
        let misses = self.misses.fetch_add(1, Relaxed) + 1;
        self.peak.fetch_max(misses.saturating_sub(self.changes.invalidations()), Relaxed);
        let mut kept = lock(&self.kept);
        let is_watched = match kept.entries.get(range) {
            Some(entry) => {
                let is_fresh = self.confirm(entry, range);
                if is_fresh {
                    entry.registrations += 1
                } else {
                    entry.expire()
                }
                is_fresh
            }
            None => self.add(&mut kept, range).is_some(),
        };
        kept.refused = (!is_watched).then_some(range);
        is_watched
    }

    fn add(&self, kept: &mut Kept, range: AddrRange) -> Option<()> {
        if !kept.reports_drops
            && kept.entries.len().min(kept.added_since_expiry) >= self.most_entries
        {
            kept.entries.expire_unused();
            kept.added_since_expiry = 0;
        }
        let mut entry = Entry::new(range, &self.changes).ok()?;
        // A watch may itself raise an event on everything, as when it finds new code, and is then void.
        for _ in 0..3 {
            entry.reset();
            let watch = self.watcher.watch(range).inspect_err(|why| {
                self.unwatchable.fetch_add(1, Relaxed);
                report::note_uncached(*why);
            });
            entry.watch = watch.ok()?;
            if entry.is_fresh() {
                kept.added_since_expiry += 1;
                return kept.entries.add(entry).ok();
            }
        }
        None
    }

    /// The mark is read last, because only the verdict waits for the events of earlier calls.
    fn confirm(&self, entry: &Entry, range: AddrRange) -> bool {
        matches!(self.watcher.confirm(&entry.watch, range), Verdict::Fresh) && entry.is_fresh()
    }

    /// Whether libfabric may use its registration of `range`. If not, it drops it.
    pub(super) fn is_fresh(&self, range: AddrRange) -> bool {
        if !self.is_ours() {
            return false;
        }
        let mut kept = lock(&self.kept);
        if let Some(entry) = kept.entries.get(range) {
            if self.confirm(entry, range) {
                entry.is_used = true;
                self.hits.store(self.hits.load(Relaxed) + 1, Relaxed);
                return true;
            }
            if entry.registrations > 1 {
                entry.expire();
            }
            kept.entries.release(range);
        }
        kept.refused = Some(range);
        false
    }

    /// libfabric has dropped a registration of `range`.
    pub(super) fn release(&self, range: AddrRange) {
        if self.is_ours() {
            let mut kept = lock(&self.kept);
            kept.reports_drops = true;
            if kept.refused.take() != Some(range) {
                kept.entries.release(range);
            }
        }
    }

    /// Only a cache that has started our monitor is known to be fed.
    pub(super) fn status(&self) -> Status {
        if !self.was_started.load(SeqCst) {
            return Status::new(State::Ready, "no cache has asked for our monitor");
        }
        let registrations = self.misses.load(Relaxed);
        let hits = Some(self.hits.load(Relaxed));
        let mut counts = PeerCounts { hits, registrations, ..PeerCounts::default() };
        if !self.watcher.watches_host_memory() {
            return Status { counts: Some(counts), ..Status::new(State::Off, "no monitor runs") };
        }
        counts.invalidations = self.changes.invalidations();
        counts.peak_registrations = self.peak.load(Relaxed);
        counts.unwatchable = self.unwatchable.load(Relaxed);
        Status { counts: Some(counts), ..Status::new(State::Fed, "") }
    }
}

#[cfg(test)]
mod tests;
