//! The answers to libfabric's questions: may a registration be kept, and is a kept one still fresh?

use super::backlog::Backlog;
use super::witness::Witness;
use monitor_core::{AddrRange, Event, InlineSubscriber};
use mrcache_process::heap::NoMemory;
use mrcache_process::{generation, is_generation};
use std::fmt::{self, Display};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(super) struct Feed {
    witness: Witness,
    backlog: Backlog,
    /// Whether libfabric has a cache. Before its first, its list of them is not initialised.
    is_started: AtomicBool,
    /// Whether libfabric has kept an entry yet. Events from before then would only reach its first
    /// entry late and cost it a second registration, and the first watch often raises one itself.
    has_kept: AtomicBool,
    generation: u64,
    /// libfabric asks `is_fresh` before each hit, and `watch` at each miss that it has room to keep.
    hits: AtomicU64,
    misses: AtomicU64,
    uncached: AtomicU64,
}

impl Feed {
    pub(super) fn new(witness: Witness) -> Result<Self, NoMemory> {
        let (is_started, has_kept, hits, misses, uncached) = Default::default();
        let (backlog, generation) = (Backlog::new()?, generation());
        Ok(Self { witness, backlog, is_started, has_kept, generation, hits, misses, uncached })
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
        if self.has_kept.load(SeqCst) {
            self.backlog.on_event(event);
        }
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
        let is_watched = self.is_ours() && self.witness.watch(range);
        self.has_kept.fetch_or(is_watched, SeqCst);
        self.misses.fetch_add(1, Relaxed);
        self.uncached.fetch_add((!is_watched).into(), Relaxed);
        is_watched
    }

    /// The witness is not enough: its entry may have been made since, for another domain's.
    pub(super) fn is_fresh(&self, range: AddrRange) -> bool {
        let is_fresh =
            self.is_ours() && self.witness.vouches_for(range) && !self.backlog.touches(range);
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
        let feed = Feed::new(Witness::start(&Config::default()).unwrap()).unwrap();
        (feed, AddrRange::saturating(pages.addr, pages.len), pages)
    }

    #[expect(unsafe_code, reason = "it maps memory")]
    fn map_file_over(range: AddrRange) -> std::fs::File {
        use std::os::fd::{AsRawFd, FromRawFd};
        // SAFETY: the descriptor is new, and the pages are the test's own.
        unsafe {
            let file = std::fs::File::from_raw_fd(libc::memfd_create(c"feed".as_ptr(), 0));
            file.set_len(range.len() as u64).unwrap();
            let (at, flags) = (range.start() as *mut _, libc::MAP_SHARED | libc::MAP_FIXED);
            assert_eq!(
                libc::mmap(at, range.len(), libc::PROT_READ, flags, file.as_raw_fd(), 0),
                at
            );
            file
        }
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
    fn an_event_from_before_the_first_entry_does_not_cost_that_entry() {
        testkit::isolated(|| {
            let (feed, range, _pages) = feed_and_page();
            feed.record(Event::ANYTHING);
            assert!(feed.watch(range) && feed.is_fresh(range));
            feed.deliver(|range| panic!("libfabric was told of {range}"));
        });
    }

    #[test]
    fn an_entry_on_a_file_is_not_fresh_once_the_file_was_truncated() {
        testkit::isolated(|| {
            let (feed, range, _pages) = feed_and_page();
            let file = map_file_over(range);
            testkit::eventually("the file is old enough to be kept", || feed.watch(range));
            assert!(feed.is_fresh(range));
            file.set_len(0).and_then(|()| file.set_len(range.len() as u64)).unwrap();
            assert!(!feed.is_fresh(range));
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
