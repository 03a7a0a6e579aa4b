//! The answers to libfabric's questions: may a registration be kept, and is a kept one still fresh?

use super::backlog::Backlog;
use super::sources::Sources;
use monitor_core::internal::heap::NoMemory;
use monitor_core::internal::{generation, is_generation};
use monitor_core::{AddrRange, Event, InlineSubscriber};
use std::fmt::{self, Display};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(super) struct Feed {
    sources: Sources,
    backlog: Backlog,
    /// Whether libfabric has a cache. Before its first, its list of them is not initialised.
    is_started: AtomicBool,
    generation: u64,
    /// libfabric asks `is_fresh` before each hit, and `watch` at each miss that it has room to keep.
    hits: AtomicU64,
    misses: AtomicU64,
    uncached: AtomicU64,
}

impl Feed {
    pub(super) fn new(sources: Sources) -> Result<Self, NoMemory> {
        let (is_started, hits, misses, uncached) = Default::default();
        let (backlog, generation) = (Backlog::new()?, generation());
        Ok(Self { sources, backlog, is_started, generation, hits, misses, uncached })
    }

    /// A forked child may have inherited libfabric's lock from a thread that it does not have. So
    /// it tells libfabric nothing, and lets it keep nothing.
    pub(super) fn is_ours(&self) -> bool {
        is_generation(self.generation)
    }

    pub(super) fn is_started(&self) -> bool {
        self.is_started.load(SeqCst)
    }

    pub(super) fn set_started(&self, is_started: bool) {
        self.is_started.store(is_started, SeqCst);
    }

    /// This is on the event path.
    pub(super) fn record(&self, event: Event) {
        self.backlog.on_event(event);
    }

    /// Passes the recorded events on. Only one thread may call it.
    pub(super) fn deliver(&self, notify: impl Fn(AddrRange)) {
        if self.is_ours() {
            self.backlog.drain(|range| _ = self.is_started().then(|| notify(range)));
        }
    }

    /// Whether libfabric may keep a registration of `range`.
    pub(super) fn watch(&self, range: AddrRange) -> bool {
        // A second domain can cache while the first has yet to start the monitor.
        self.set_started(true);
        let is_watched = self.is_ours() && self.sources.watch(range);
        self.misses.fetch_add(1, Relaxed);
        self.uncached.fetch_add((!is_watched).into(), Relaxed);
        is_watched
    }

    pub(super) fn is_fresh(&self, range: AddrRange) -> bool {
        let is_fresh = self.is_ours() && self.sources.settle() && !self.backlog.touches(range);
        self.hits.fetch_add(is_fresh.into(), Relaxed);
        is_fresh
    }

    pub(super) fn counts(&self) -> impl Display {
        let [hits, misses, uncached] =
            [&self.hits, &self.misses, &self.uncached].map(|count| count.load(Relaxed));
        fmt::from_fn(move |f| {
            write!(
                f,
                "its own cache had {hits} hits and {misses} misses, {uncached} of them uncached"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use monitor_core::Cause;
    use mrcache::Config;
    use std::cell::Cell;
    use testkit::Pages;

    fn feed_and_page() -> (Feed, AddrRange, Pages) {
        let pages = Pages::new(1);
        let feed = Feed::new(Sources::start(&Config::default()).unwrap()).unwrap();
        (feed, AddrRange::saturating(pages.addr, pages.len), pages)
    }

    #[test]
    fn an_entry_that_is_cached_before_the_monitor_is_started_is_invalidated() {
        testkit::isolated(|| {
            let ((feed, range, _pages), told) = (feed_and_page(), Cell::new(None));
            assert!(feed.watch(range));
            feed.record(Event::new(range, Cause::Unmapped));
            feed.deliver(|range| told.set(Some(range)));
            assert_eq!(told.get(), Some(range));
        });
    }

    #[test]
    fn a_forked_child_keeps_nothing() {
        testkit::isolated(|| {
            let (feed, range, _pages) = feed_and_page();
            let answers = || (feed.watch(range), feed.is_fresh(range));
            assert_eq!(answers(), (true, true));
            testkit::in_fork(|| assert_eq!(answers(), (false, false)));
        });
    }
}
