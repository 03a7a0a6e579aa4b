//! The entries that have left the table and are waiting for the registrar.
//!
//! A retired entry is *doomed* until it is sorted, with a batch of others that share one survey.
//! If nobody holds it, it is then *claimed*, and can be deregistered. Otherwise the registrar is
//! told of its retirement, and it is parked, in no queue, until its release dooms it again.

use super::budget::Budget;
use super::calls::Task;
use super::part::Part;
use super::queue::{Name, Queue};
use crate::base::thread::thread_pointer;
use crate::index::{Entry, Surveyor};
use std::cell::Cell;

/// How many doomed entries are sorted at once.
const BATCH: usize = 64;
/// A backlog with this many bytes is worth a miss's time, however few entries it has.
const PRESSING_BYTES: usize = 16 << 20;

/// Which calls to the registrar an entry still needs, and who is making one.
#[derive(Default)]
pub(super) struct Errand {
    has_key: Cell<bool>,
    is_untold: Cell<bool>,
    /// The thread that has made the latest call, or is making it.
    thread: Cell<usize>,
    /// The number of its latest chore.
    number: Cell<u64>,
}

impl Errand {
    /// The calling thread is about to register the entry.
    #[inline]
    pub(super) fn begin(&self) {
        self.has_key.set(true);
        self.is_untold.set(true);
        self.thread.set(thread_pointer());
    }

    /// The entry is uncached, so the registrar is not told of a retirement.
    pub(super) fn stay_out(&self, has_key: bool) {
        self.has_key.set(has_key);
        self.is_untold.set(false);
    }

    pub(super) fn has_key(&self) -> bool {
        self.has_key.get()
    }

    #[inline]
    pub(super) fn is_this_threads(&self) -> bool {
        self.thread.get() == thread_pointer()
    }
}

pub(crate) struct Backlog {
    doomed: Queue,
    /// Held entries of which the registrar has yet to be told.
    untold: Queue,
    claimed: Queue,
    /// The entries whose chores are under way, in the order in which those began.
    busy: Queue,
    begun: u64,
}

impl Default for Backlog {
    fn default() -> Self {
        let [doomed, untold, claimed, busy] =
            [Name::Doomed, Name::Untold, Name::Claimed, Name::Busy].map(Queue::new);
        Self { doomed, untold, claimed, busy, begun: 0 }
    }
}

impl Backlog {
    /// How many entries are waiting.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.doomed.len() + self.untold.len() + self.claimed.len()
    }

    /// After so many more chores, every entry that is waiting now has had its own.
    pub(crate) fn chores(&self) -> usize {
        if self.len() == 0 { 0 } else { self.len() + BATCH }
    }

    /// Whether it is too large to leave to a background thread.
    #[inline]
    pub(crate) fn is_pressing(&self) -> bool {
        self.len() >= BATCH
            || self.doomed.bytes().saturating_add(self.claimed.bytes()) >= PRESSING_BYTES
    }

    /// Takes a queued entry that is out of the table, and chilled.
    #[inline]
    pub(super) fn doom(&mut self, entry: &'static Entry) {
        self.doomed.push_back(entry);
    }

    /// Takes an entry that is ready to be deregistered.
    pub(super) fn add_claimed(&mut self, entry: &'static Entry) {
        self.claimed.push_back(entry);
    }

    /// Begins the chore whose turn it is.
    #[inline]
    pub(super) fn next(&mut self, surveyor: &mut Surveyor, budget: &mut Budget) -> Option<Task> {
        while self.claimed.len() + self.untold.len() == 0 && self.doomed.len() > 0 {
            self.sort(surveyor, budget);
        }
        match self.claimed.pop_front() {
            Some(entry) => Some(self.begin(entry, true)),
            None => self.untold.pop_front().map(|entry| self.begin(entry, false)),
        }
    }

    /// Begins a chore on an entry that is in no queue. One that `is_claimed` is deregistered.
    #[inline]
    pub(super) fn begin(&mut self, entry: &'static Entry, is_claimed: bool) -> Task {
        let errand = Errand::of(entry);
        self.begun += 1;
        errand.number.set(self.begun);
        errand.thread.set(thread_pointer());
        self.busy.push_back(entry);
        Task { entry, tells: errand.is_untold.replace(false), deregisters: is_claimed }
    }

    /// Ends a chore. An entry that has not been deregistered is next in line.
    #[inline]
    pub(super) fn end(&mut self, task: Task) {
        self.busy.remove(task.entry);
        match task.entry.state().is_retired() {
            _ if task.deregisters => {}
            true => self.doomed.push_front(task.entry),
            false => self.claimed.push_front(task.entry),
        }
    }

    /// The entries whose chores are under way.
    pub(super) fn busy(&self) -> impl Iterator<Item = &'static Entry> + use<> {
        self.busy.iter()
    }

    /// How many chores the calling thread is inside. It is more than one if a registrar calls back.
    #[inline]
    pub(crate) fn depth(&self) -> usize {
        self.busy().filter(|entry| Errand::of(entry).is_this_threads()).count()
    }

    /// How many chores have ever begun.
    pub(crate) fn begun(&self) -> u64 {
        self.begun
    }

    /// Whether the first `count` chores have all ended.
    pub(crate) fn has_ended(&self, count: u64) -> bool {
        self.busy.first().is_none_or(|oldest| Errand::of(oldest).number.get() > count)
    }

    #[inline(never)]
    fn sort(&mut self, surveyor: &mut Surveyor, budget: &mut Budget) {
        let (mut held, len) = ([None; BATCH], self.doomed.len().min(BATCH));
        surveyor.settle(self.doomed.iter().take(len));
        for place in &mut held[..len] {
            let Some(entry) = self.doomed.pop_front() else { break };
            if surveyor.claim_queued(entry) {
                self.claimed.push_back(entry);
                continue;
            }
            budget.set_charged(entry, false);
            if Errand::of(entry).is_untold.get() {
                self.untold.push_back(entry);
            } else {
                *place = Some(entry);
            }
        }
        surveyor.park(&mut held[..len], |entry| {
            budget.set_charged(entry, true);
            self.claimed.push_back(entry);
        });
    }
}
