//! What the cache does with a monitor's answers.
#![allow(unexpected_cfgs, reason = "`inventory` names a system that this compiler lacks")]

mod recorder;

use mrcache::monitor::{
    AddrRange, Event, Monitor, Refusal, Role, Unwatchable, notify, register_monitor,
};
use mrcache::{Cache, Config, ErrorKind, UncachedReason};
use recorder::{Probe, key, open, pages, take};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use testkit::isolated;

/// A third party's monitor that does as the test says.
struct Puppet {
    refuses_to_start: AtomicBool,
    /// So many watches are voided just before they return.
    upheavals: AtomicU32,
    has_pending_event: AtomicBool,
    is_stuck: AtomicBool,
}

static PUPPET: Puppet = Puppet {
    refuses_to_start: AtomicBool::new(false),
    upheavals: AtomicU32::new(0),
    has_pending_event: AtomicBool::new(false),
    is_stuck: AtomicBool::new(false),
};
register_monitor!(PUPPET);

impl Monitor for Puppet {
    fn name(&self) -> &'static str {
        "puppet"
    }

    fn start(&self) -> Result<(), Refusal> {
        if self.refuses_to_start.load(SeqCst) {
            Err(Refusal::new("its strings are cut"))
        } else {
            Ok(())
        }
    }

    fn watch(&self, range: AddrRange, _: Role) -> Result<(), Unwatchable> {
        if self.upheavals.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            notify(Event::ANYTHING);
        }
        if range.overlaps(pages(13, 1)) { Err(Unwatchable::new("an unlucky page")) } else { Ok(()) }
    }

    fn is_deferred(&self) -> bool {
        true
    }

    fn settle(&self, _: Role) -> bool {
        if self.has_pending_event.swap(false, SeqCst) {
            notify(Event::ANYTHING);
        }
        !self.is_stuck.load(SeqCst)
    }
}

#[test]
fn a_named_monitor_that_cannot_start_is_an_error() {
    isolated(|| {
        PUPPET.refuses_to_start.store(true, SeqCst);
        let probe = Probe::default();
        let error =
            Cache::new(probe.recorder(), Config::default().with_monitors("manual+puppet").unwrap())
                .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::MonitorUnavailable);
        assert!(
            error.to_string().contains("`puppet` cannot start: its strings are cut")
                && probe.get().dropped
        );
    });
}

#[test]
fn memory_is_uncached_only_if_no_monitor_watches_it() {
    isolated(|| {
        let why = take(&open("monitors=puppet").0, pages(13, 1)).uncached().unwrap();
        assert_eq!((why.reason(), why.detail()), (UncachedReason::Unwatchable, "an unlucky page"));
        for monitors in ["monitors=puppet+manual", "monitors=manual+puppet"] {
            assert_eq!(take(&open(monitors).0, pages(13, 1)).uncached(), None);
        }
    });
}

#[test]
fn a_hit_waits_for_a_deferred_monitor() {
    isolated(|| {
        let (cache, _) = open("monitors=puppet");
        assert_eq!([0, 0].map(|_| key(&cache, pages(0, 1))), [1, 1]);
        PUPPET.has_pending_event.store(true, SeqCst);
        assert_eq!(key(&cache, pages(0, 1)), 2);
        PUPPET.is_stuck.store(true, SeqCst);
        assert_eq!(take(&cache, pages(0, 1)).uncached().unwrap().reason(), UncachedReason::Raced);
    });
}

#[test]
fn a_watch_that_is_voided_before_its_entry_is_published_caches_nothing() {
    isolated(|| {
        let (cache, _) = open("monitors=puppet");
        PUPPET.upheavals.store(2, SeqCst);
        assert_eq!(take(&cache, pages(0, 1)).uncached().unwrap().reason(), UncachedReason::Raced);
        PUPPET.upheavals.store(1, SeqCst);
        assert_eq!(take(&cache, pages(0, 1)).uncached(), None, "it is watched a second time");
    });
}

#[test]
fn what_userfaultfd_saw_shows_as_soon_as_the_call_has_returned() {
    /// Holds the reader up between reading an event and telling the cache.
    struct Dawdler;
    // SAFETY: it waits, against the rules, but for nothing that another thread holds.
    unsafe impl mrcache::monitor::InlineSubscriber for Dawdler {
        fn on_event(&self, _: Event) {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }
    isolated(|| {
        let memory = testkit::Pages::new(1);
        let range = AddrRange::new(memory.addr, memory.len).unwrap();
        let _first = mrcache::monitor::subscribe_inline(range, std::sync::Arc::new(Dawdler));
        let (cache, _) = open("monitors=uffd");
        let handle = take(&cache, range);
        memory.discard(0, 1);
        assert!(handle.is_retired());
        key(&cache, range);
        memory.discard(0, 1);
        assert_eq!(cache.counters().invalidations, 2);
    });
}
