//! Our record of the ranges that libfabric keeps, each with a subscription of its own.
//!
//! An event on a range only marks its entry stale and rings a bell, so an event on other memory
//! costs nothing and wakes nobody. Both steps can be repeated, so a signal handler may jump out of
//! them: the core then publishes an event on everything.
//!
//! libfabric names a range and not the domain that asks, and before version 2.1 it does not say when
//! it drops one. A newer entry must never vouch for an older registration of the same range.
//! Hence the rule: an entry stays until every registration that it stands for is known to be gone,
//! either because each was given up, or because libfabric has been told of the change.

use monitor_core::{AddrRange, Cause, Event, InlineSubscriber, Subscription, subscribe_inline};
use mrcache_process::Bell;
use mrcache_process::heap::{self, NoMemory};
use mrcache_watch::Watch;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

const FRESH: usize = usize::MAX;

/// What the event path shares with the thread that tells libfabric.
#[derive(Default)]
pub(super) struct Changes {
    bell: Bell,
    has_work: AtomicBool,
    invalidations: AtomicU64,
}

impl Changes {
    pub(super) fn announce(&self) {
        self.has_work.store(true, SeqCst);
        self.bell.ring();
    }

    /// Sleeps until an entry has gone stale. Only one thread may call it.
    pub(super) fn wait(&self) {
        while !self.has_work.load(SeqCst) {
            self.bell.sleep_unless(|| self.has_work.load(SeqCst), None);
        }
    }

    /// Whether an entry has gone stale since the last call.
    pub(super) fn take(&self) -> bool {
        self.has_work.swap(false, SeqCst)
    }

    pub(super) fn invalidations(&self) -> u64 {
        self.invalidations.load(Relaxed)
    }
}

/// Whether the pages of one range have changed.
pub(super) struct Mark {
    range: AddrRange,
    /// The address of a byte whose page has changed, or [`FRESH`].
    changed: AtomicUsize,
    changes: Arc<Changes>,
}

// SAFETY: it only updates atomics and rings the bell, which never waits.
#[expect(unsafe_code, reason = "it runs on the event path")]
unsafe impl InlineSubscriber for Mark {
    fn on_event(&self, event: Event) {
        if self.set(event.range().start()) && event.cause() != Cause::Unknown {
            self.changes.invalidations.fetch_add(1, Relaxed);
        }
        self.changes.announce();
    }
}

impl Mark {
    /// Returns whether the range was fresh until now.
    fn set(&self, from: usize) -> bool {
        self.changed.swap(from.max(self.range.start()), SeqCst) == FRESH
    }

    /// One byte is enough to make libfabric drop the registration, and it spares the neighbours.
    pub(super) fn changed_byte(&self) -> Option<AddrRange> {
        let changed = self.changed.load(SeqCst);
        (changed != FRESH).then(|| AddrRange::saturating(changed, 1))
    }
}

pub(super) struct Entry {
    mark: Arc<Mark>,
    pub(super) watch: Watch,
    /// At most this many registrations of the range exist, in all domains.
    pub(super) registrations: usize,
    /// Whether it has had a hit since the last [`Entries::expire_unused`].
    pub(super) is_used: bool,
    /// Whether libfabric must be told even if that costs it a newer registration.
    is_in_the_way: bool,
    _subscription: Subscription,
}

impl Entry {
    /// An entry that hears events from now on, and has yet to be watched.
    pub(super) fn new(range: AddrRange, changes: &Arc<Changes>) -> io::Result<Self> {
        let mark = heap::arc(Mark { range, changed: FRESH.into(), changes: changes.clone() })?;
        Ok(Self {
            _subscription: subscribe_inline(range, mark.clone())?,
            mark,
            watch: Watch::default(),
            registrations: 1,
            is_used: false,
            is_in_the_way: false,
        })
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.mark.changed_byte().is_none()
    }

    /// Forgets the events so far. It is for an entry that stands for no registration yet.
    pub(super) fn reset(&self) {
        self.mark.changed.store(FRESH, SeqCst);
    }

    /// Has libfabric told to drop the range, whatever that costs.
    pub(super) fn expire(&mut self) {
        if self.is_fresh() {
            self.mark.set(0);
        }
        self.is_in_the_way = true;
        self.mark.changes.announce();
    }
}

/// In the order of their ranges.
#[derive(Default)]
pub(super) struct Entries(Vec<(AddrRange, Box<Entry>)>);

impl Entries {
    fn position(&self, range: AddrRange) -> Result<usize, usize> {
        self.0.binary_search_by_key(&(range.start(), range.end()), |it| (it.0.start(), it.0.end()))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn get(&mut self, range: AddrRange) -> Option<&mut Entry> {
        self.position(range).ok().map(|at| &mut *self.0[at].1)
    }

    /// Adds the entry of a range that has none.
    pub(super) fn add(&mut self, entry: Entry) -> Result<(), NoMemory> {
        let (range, entry) = (entry.mark.range, heap::boxed(entry)?);
        self.0.try_reserve(1).map_err(|_| NoMemory)?;
        self.0.insert(self.position(range).unwrap_or_else(|at| at), (range, entry));
        Ok(())
    }

    /// libfabric has given up one registration of `range`.
    pub(super) fn release(&mut self, range: AddrRange) {
        if let Ok(at) = self.position(range) {
            self.0[at].1.registrations -= 1;
            if self.0[at].1.registrations == 0 {
                self.0.remove(at);
            }
        }
    }

    pub(super) fn expire_unused(&mut self) {
        for (_, entry) in &mut self.0 {
            if !std::mem::take(&mut entry.is_used) {
                entry.expire();
            }
        }
    }

    /// The stale entries of which libfabric should be told now.
    ///
    /// If the changed byte lies in a fresh entry, that was made after the change, and telling
    /// libfabric would only cost it that registration. The stale entry then waits.
    pub(super) fn due(&self) -> Result<Vec<Arc<Mark>>, NoMemory> {
        // The start of each fresh entry, and the highest end of those up to it.
        let fresh = self.0.iter().filter(|(_, entry)| entry.is_fresh());
        let reach = heap::collect(fresh.scan(0, |end, (range, _)| {
            *end = range.end().max(*end);
            Some((range.start(), *end))
        }))?;
        let is_in_fresh_entry = |byte| {
            let earlier = &reach[..reach.partition_point(|(start, _)| *start <= byte)];
            earlier.last().is_some_and(|(_, end)| byte < *end)
        };
        heap::collect(self.0.iter().filter_map(|(_, entry)| {
            let byte = entry.mark.changed_byte()?.start();
            (entry.is_in_the_way || !is_in_fresh_entry(byte)).then(|| entry.mark.clone())
        }))
    }

    /// libfabric has been told of `mark`, whose entry may have been released and made anew since.
    pub(super) fn remove(&mut self, mark: &Arc<Mark>) {
        if let Ok(at) = self.position(mark.range)
            && Arc::ptr_eq(&self.0[at].1.mark, mark)
        {
            self.0.remove(at);
        }
    }
}
