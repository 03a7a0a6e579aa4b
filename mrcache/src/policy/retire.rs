//! The way of a retired entry: out of the table, through the backlog, and back to the free list.

use super::CacheState;
use super::calls::Task;
use crate::index::Entry;
use monitor_core::AddrRange;
use mrcache_process::wait_at_most;
use mrcache_process::{Grace, event_readers};
use std::ptr;
use std::time::Duration;

impl CacheState {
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
            if !wait_at_most(PATIENCE, || event_readers().poll(&mut grace)) {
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
        self.scanner.sample(retired);
        self.requeue(retired);
    }

    /// Takes a queued entry that is out of the table, such as a parked one that has been released.
    #[inline]
    pub(crate) fn requeue(&mut self, entry: &'static Entry) {
        self.budget.set_charged(entry, true);
        self.backlog.add_retired(entry);
    }

    /// Follows the last release of an uncached entry. Returns whether it must be deregistered.
    pub(crate) fn end_uncached(&mut self, entry: &'static Entry) -> bool {
        let has_key = entry.record().calls.needs_deregister.get();
        if !has_key {
            self.free(entry);
        }
        has_key
    }

    /// Whether any retired entry is waiting, in the backlog or on its way there.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.backlog.len() > 0 || !self.queued.is_empty() || self.index.has_queued()
    }

    /// The backlog's next task.
    #[inline]
    pub(crate) fn next_task(&mut self) -> Option<Task> {
        self.next_task_up_to(usize::MAX)
    }

    /// The same, unless that would deregister more than `longest` bytes.
    #[inline]
    pub(crate) fn next_task_up_to(&mut self, longest: usize) -> Option<Task> {
        let (entry, is_claimed) =
            self.backlog.next(&mut self.scanner, &mut self.budget, longest)?;
        Some(self.begin_task(entry, is_claimed))
    }

    /// Begins the task on an entry that is in no queue. One that `is_claimed` is deregistered.
    #[inline]
    pub(crate) fn begin_task(&mut self, entry: &'static Entry, is_claimed: bool) -> Task {
        self.backlog.begin(entry);
        Task::new(entry, is_claimed, self.registrar.as_deref())
    }

    /// Ends a task that has run.
    #[inline]
    pub(crate) fn end_task(&mut self, task: Task, has_failed: bool) {
        self.backlog.end(&task);
        if task.deregisters() {
            self.counters.failed_deregistrations += u64::from(has_failed);
            self.counters.note_peak();
            self.budget.set_charged(task.entry, false);
            self.count_unpinned(task.entry);
            self.free(task.entry);
        }
    }
}
