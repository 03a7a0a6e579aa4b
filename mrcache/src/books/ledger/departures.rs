//! How entries leave the books: through the backlog, or by eviction.

use super::{Books, replace};
use crate::base::time::{now, wait_until};
use crate::books::backlog::{Backlog, Errand};
use crate::books::budget::Aim;
use crate::books::calls::{Chore, Done, Task};
use crate::books::keeper::Step;
use crate::books::merge::Credit;
use crate::books::part::Part;
use crate::books::profile::Profile;
use crate::books::queue::{Name, Queue};
use crate::index::Entry;
use monitor_core::AddrRange;
use mrcache_process::{Grace, event_readers};
use std::ptr;
use std::time::Duration;

impl Books {
    /// Moves at most `most` of the entries that events have retired from the table to the backlog.
    #[inline]
    pub(crate) fn collect(&mut self, most: usize) {
        for _ in 0..most {
            if self.queued.is_empty() {
                self.queued = self.index.take_queued();
            }
            let Some(entry) = self.queued.next() else { break };
            self.take_in(entry);
        }
        self.writer.recycle(event_readers());
    }

    /// Collects the entries that an event has retired and will never queue, because a signal
    /// handler has jumped out of it. To tell those from events that are only slow, it waits for
    /// the event path, but just briefly, as it has the lock. Returns `false` if that was too short.
    #[cold]
    pub(crate) fn collect_abandoned(&mut self) -> bool {
        const PATIENCE: Duration = Duration::from_millis(2);
        let table = self.index.table();
        let retired_in = |range: AddrRange, is_wanted: &dyn Fn(&Entry) -> bool| {
            let mut found = None;
            table.walk(range, |entry| {
                found = found.or(Some(entry).filter(|it| it.state().is_retired() && is_wanted(it)));
            });
            found
        };
        self.collect(usize::MAX);
        while let Some(suspect) = retired_in(AddrRange::ALL, &|_| true) {
            let mut grace = Grace::default();
            if !wait_until(now() + PATIENCE, || event_readers().poll(&mut grace)) {
                return false;
            }
            self.collect(usize::MAX);
            retired_in(suspect.range(), &|entry| ptr::eq(entry, suspect))
                .inspect(|entry| self.take_in(entry));
        }
        true
    }

    #[inline]
    fn take_in(&mut self, retired: &'static Entry) {
        self.unlist(retired);
        self.surveyor.chill(retired);
        self.requeue(retired);
    }

    /// Takes a queued entry that is out of the table, such as a parked one that has been released.
    #[inline]
    pub(crate) fn requeue(&mut self, entry: &'static Entry) {
        self.keeper.budget_mut().set_charged(entry, true);
        self.backlog.doom(entry);
    }

    /// Follows the release of a spared entry. Returns it, evicted, if it cannot be kept.
    pub(crate) fn take_back(&mut self, entry: &'static Entry) -> Option<&'static Entry> {
        if self.is_replaced(entry) {
            replace(entry, self.index, &mut self.keeper, &self.surveyor);
            return None;
        }
        self.keeper.take_back(entry, &mut self.surveyor).then(|| self.evicted(entry))
    }

    /// Whether the entry is still live only because it was held when a wider one took its place.
    pub(crate) fn is_replaced(&self, entry: &Entry) -> bool {
        entry.state().is_live() && Credit::of(entry).is_replaced()
    }

    /// Takes back those of the next `most` watched entries that have been released.
    #[inline]
    pub(crate) fn poll(&mut self, most: usize) {
        for _ in 0..most.min(self.watched()) {
            if let Some(entry) = self.keeper.poll(&self.surveyor).and_then(|it| self.take_back(it))
            {
                self.backlog.add_claimed(entry);
            }
        }
    }

    /// Follows the last release of an uncached entry. Returns it if it must be deregistered.
    pub(crate) fn end_uncached(&mut self, entry: &'static Entry) -> Option<&'static Entry> {
        if Errand::of(entry).has_key() {
            return Some(entry);
        }
        self.free(entry);
        None
    }

    /// Begins the deregistration of an entry that `take_back` or `end_uncached` has returned.
    pub(crate) fn chore_on(&mut self, entry: &'static Entry) -> Option<Chore> {
        let task = self.backlog.begin(entry, true);
        self.chore(task)
    }

    /// Leaves the deregistration of such an entry to the backlog.
    pub(crate) fn defer(&mut self, entry: &'static Entry) {
        self.backlog.add_claimed(entry);
    }

    /// The backlog's next chore.
    #[inline]
    pub(crate) fn next_chore(&mut self) -> Option<Chore> {
        let task = self.backlog.next(&mut self.surveyor, self.keeper.budget_mut())?;
        self.chore(task)
    }

    /// The next chore towards making room, for as long as the books still `lack` it. What is
    /// retired goes first, and then what is idle.
    #[inline]
    pub(crate) fn make_room(&mut self, lack: impl Fn(&Self) -> Option<Aim>) -> Option<Chore> {
        loop {
            let aim = lack(self)?;
            if self.has_backlog() {
                self.collect(1);
                match self.next_chore() {
                    Some(chore) => return Some(chore),
                    None => continue,
                }
            }
            if let Step::Evicted(entry) = self.keeper.evict(aim, &mut self.surveyor)? {
                let entry = self.evicted(entry);
                return self.chore_on(entry);
            }
        }
    }

    /// Moves every idle entry to the backlog.
    pub(crate) fn evict_all(&mut self) {
        let mut claimed = Queue::new(Name::Claimed);
        self.poll(usize::MAX);
        self.keeper.evict_all(&mut self.surveyor, &mut claimed);
        while let Some(entry) = claimed.pop_front() {
            let entry = self.evicted(entry);
            self.backlog.add_claimed(entry);
        }
    }

    /// Ends a chore.
    #[inline]
    pub(crate) fn finish(&mut self, done: &Done) {
        let task = done.task();
        self.backlog.end(task);
        if task.deregisters {
            self.counters.failed_deregistrations += u64::from(done.has_failed());
            self.counters.note_peak();
            self.keeper.budget_mut().set_charged(task.entry, false);
            self.unpin(task.entry);
            self.free(task.entry);
        }
    }

    /// Whether any retired entry is waiting, in the backlog or on its way there.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.backlog.len() > 0 || !self.queued.is_empty() || self.index.has_queued()
    }

    pub(crate) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// What this cache alone has beyond its limits, once the chores under way have ended.
    pub(crate) fn surplus(&self) -> Option<Aim> {
        self.budget().own_lack(self.backlog.busy())
    }

    #[inline]
    fn chore(&self, task: Task) -> Option<Chore> {
        Some(Chore::new(task, self.backend.clone()?))
    }

    #[inline]
    fn evicted(&mut self, entry: &'static Entry) -> &'static Entry {
        self.unlist(entry);
        self.counters.evictions += u64::from(Profile::of(entry).uncached().is_none());
        entry
    }
}
