//! The entries that have left the table and are waiting for the registrar.
//!
//! A retired entry waits to be sorted, with a batch of others that share one scan.
//! If nobody holds it, it is then *claimed*, and can be deregistered. Otherwise the registrar is
//! told of its retirement, and it is parked, in no queue, until its release brings it back.

use super::budget::Budget;
use super::calls::Task;
use super::queue::Queue;
use crate::index::{Entry, Scanner};
use crate::record::QueueName;
use mrcache_process::this_thread;

/// How many retired entries are sorted at once.
const BATCH: usize = 64;
/// A backlog with this many bytes is worth a miss's time, however few entries it has.
const PRESSING_BYTES: usize = 16 << 20;

pub(crate) struct Backlog {
    unsorted: Queue,
    /// Held entries of which the registrar has yet to be told.
    to_notify: Queue,
    claimed: Queue,
    /// The entries whose tasks are under way, in the order in which those began.
    running: Queue,
    begun: u64,
}

impl Default for Backlog {
    fn default() -> Self {
        let [unsorted, to_notify, claimed, running] =
            [QueueName::Unsorted, QueueName::ToNotify, QueueName::Claimed, QueueName::Running]
                .map(Queue::new);
        Self { unsorted, to_notify, claimed, running, begun: 0 }
    }
}

impl Backlog {
    /// How many entries are waiting.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.unsorted.len() + self.to_notify.len() + self.claimed.len()
    }

    /// After so many more tasks, every entry that is waiting now has had its own.
    pub(crate) fn tasks(&self) -> usize {
        if self.len() == 0 { 0 } else { self.len() + BATCH }
    }

    /// Whether it is too large to leave to a background thread.
    #[inline]
    pub(crate) fn is_pressing(&self) -> bool {
        self.len() >= BATCH
            || self.unsorted.bytes().saturating_add(self.claimed.bytes()) >= PRESSING_BYTES
    }

    /// Takes a queued entry that is out of the table, and sampled.
    #[inline]
    pub(super) fn add_retired(&mut self, entry: &'static Entry) {
        self.unsorted.push_back(entry);
    }

    /// Takes an entry that is ready to be deregistered.
    pub(crate) fn add_claimed(&mut self, entry: &'static Entry) {
        self.claimed.push_back(entry);
    }

    /// Takes out the entry whose turn it is, and says whether it is claimed. A claimed one that is
    /// longer than `longest` keeps its turn.
    #[inline]
    pub(super) fn next(
        &mut self,
        scanner: &mut Scanner,
        budget: &mut Budget,
        longest: usize,
    ) -> Option<(&'static Entry, bool)> {
        while self.claimed.len() + self.to_notify.len() == 0 && self.unsorted.len() > 0 {
            self.sort(scanner, budget);
        }
        if self.claimed.first().is_some_and(|entry| entry.len() > longest) {
            return None;
        }
        match self.claimed.pop_front() {
            Some(entry) => Some((entry, true)),
            None => self.to_notify.pop_front().map(|entry| (entry, false)),
        }
    }

    /// Notes that the calling thread begins a task on an entry that is in no queue.
    #[inline]
    pub(super) fn begin(&mut self, entry: &'static Entry) {
        self.begun += 1;
        entry.record().calls.task.set(self.begun);
        entry.record().calls.thread.set(this_thread());
        self.running.push_back(entry);
    }

    /// Ends a task. An entry that has not been deregistered is next in line.
    #[inline]
    pub(super) fn end(&mut self, task: &Task) {
        self.running.remove(task.entry);
        match task.entry.state().is_retired() {
            _ if task.deregisters() => {}
            true => self.unsorted.push_front(task.entry),
            false => self.claimed.push_front(task.entry),
        }
    }

    /// The entries whose tasks are under way.
    pub(super) fn running(&self) -> impl Iterator<Item = &'static Entry> + use<> {
        self.running.iter()
    }

    /// How many tasks the calling thread is inside. It is more than one if a registrar calls back.
    #[inline]
    pub(crate) fn depth(&self) -> usize {
        self.running().filter(|entry| entry.record().calls.thread.get() == this_thread()).count()
    }

    /// Whether any task is under way.
    pub(crate) fn is_running(&self) -> bool {
        self.running.len() > 0
    }

    /// How many tasks have ever begun.
    pub(crate) fn begun(&self) -> u64 {
        self.begun
    }

    /// Whether the first `count` tasks have all ended.
    pub(crate) fn has_ended(&self, count: u64) -> bool {
        self.running.first().is_none_or(|oldest| oldest.record().calls.task.get() > count)
    }

    #[inline(never)]
    fn sort(&mut self, scanner: &mut Scanner, budget: &mut Budget) {
        let (mut held, len) = ([None; BATCH], self.unsorted.len().min(BATCH));
        scanner.settle(self.unsorted.iter().take(len));
        for place in &mut held[..len] {
            let Some(entry) = self.unsorted.pop_front() else { break };
            if scanner.claim_queued(entry) {
                self.claimed.push_back(entry);
                continue;
            }
            budget.set_charged(entry, false);
            if entry.record().calls.needs_retired.get() {
                self.to_notify.push_back(entry);
            } else {
                *place = Some(entry);
            }
        }
        scanner.park(&mut held[..len], |entry| {
            budget.set_charged(entry, true);
            self.claimed.push_back(entry);
        });
    }
}
