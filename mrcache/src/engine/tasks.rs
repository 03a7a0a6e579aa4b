//! Running tasks: telling the registrar of retirements, and deregistering.
//!
//! Tasks run one at a time with the lock let go, so any number of threads share a backlog, and
//! each can stop when it has paid its share. A registrar may call the cache from inside a task.
//! Such a call runs tasks too, but a call from inside one of those runs none, so the stack stays
//! short however long the backlog is.

use super::store::{Locked, Progress};
use crate::policy::{CacheState, Need, Reclaimer, Task, Victims, longest_to_wait_for};
use monitor_core::support::is_inside_subscriber;
use mrcache_process::gate;
use std::hint::cold_path;

/// A thread that is inside this many tasks begins no more of its own accord.
const DEEPEST: usize = 2;
/// How many retired entries a request takes out of the table at most.
const COLLECTED: usize = 256;
/// How many polled entries it looks at.
const POLLED: usize = 2;
/// How many tasks of a pressing backlog it runs beside a background thread. That is more than it
/// can add, so the backlog cannot outgrow a slow registrar.
const HELPING: usize = 4;
/// And how many of any backlog, where there is no such thread.
const ALONE: usize = 32;

impl Locked {
    /// Whether the caller is so deep in its registrar's callbacks that it must begin no task.
    #[inline]
    pub(super) fn is_too_deep(&self) -> bool {
        self.backlog.depth() >= DEEPEST
    }

    /// Runs one task.
    #[inline]
    pub(super) fn run(&mut self, mut task: Task) {
        let (store, only_notifies) = (self.store, !task.deregisters());
        let has_failed = self.unlocked(|progress| {
            let result = task.run(|| !store.is_background() || gate::is_open());
            result.map_err(|error| _ = progress.failure.get_or_insert(error)).is_err()
        });
        let has_deregistered = task.deregisters();
        self.end_task(task, has_failed);
        // The entry is back in the backlog, which a cache that has closed meanwhile will not clear.
        self.has_deferred_tasks |= only_notifies && self.reclaimer == Reclaimer::Closed;
        if has_deregistered {
            store.shared().count_unpin();
            self.progress.deregistered += 1;
        }
    }

    /// Runs the tasks that `next` gives, until it gives none.
    #[inline]
    pub(super) fn run_all(&mut self, mut next: impl FnMut(&mut CacheState) -> Option<Task>) {
        if self.is_too_deep() {
            return;
        }
        // A subscriber runs on a thread of the library's too, which an exit must stop.
        while !(gate::is_exiting() && is_inside_subscriber())
            && let Some(task) = next(self)
        {
            self.run(task);
        }
    }

    #[inline(never)]
    fn run_backlog(&mut self, most: usize, longest: usize) {
        let mut turns = 0..most;
        self.run_all(|state| turns.next().and_then(|_| state.next_task_up_to(longest)));
    }

    /// Runs the tasks of all the entries that have been retired so far.
    #[inline(never)]
    pub(super) fn clear_backlog(&mut self) {
        self.collect(usize::MAX);
        let tasks = self.backlog.tasks();
        // An entry that is released while the registrar is told of it has two.
        self.run_backlog(2 * tasks, usize::MAX);
    }

    /// Pays the share of the backlog that falls to a request of `len` bytes. It leaves much longer
    /// entries to the background thread, if there is one.
    #[inline]
    pub(super) fn pay_share(&mut self, len: usize) {
        let state = &mut **self;
        state.collect(COLLECTED);
        if state.needs_polling() {
            state.poll(POLLED);
        }
        match self.reclaimer {
            Reclaimer::Background if !self.backlog.is_pressing() => {}
            Reclaimer::Background => self.run_backlog(HELPING, longest_to_wait_for(len)),
            Reclaimer::Callers => {
                self.run_backlog(ALONE, usize::MAX);
                let mut turns = 0..ALONE;
                self.run_all(|state| turns.next().and_then(|_| next_demanded(state)));
            }
            Reclaimer::Closed if self.is_too_deep() => self.has_deferred_tasks = true,
            Reclaimer::Closed => self.clear_backlog(),
        }
    }

    /// Unpins until the cache no longer `lack`s room. It stops sooner once it has seen to twice as
    /// much as an entry of `len` bytes, which is the most that such a request is made to pay.
    #[inline]
    pub(super) fn make_room(&mut self, len: usize, lack: impl Fn(&CacheState) -> Option<Victims>) {
        let mut need =
            Some(Need { victims: Victims::Any, entries: 2, bytes: len.saturating_mul(2) });
        self.run_all(|state| {
            let left = need?;
            state.next_task_for_room(&lack).inspect(|task| need = left.less(task.len()))
        });
    }

    /// Unpins what is needed, as far as it is retired or idle. Failing that, it looks whether the
    /// next `polled` held entries have been released.
    pub(super) fn shed(&mut self, need: Need, polled: usize) {
        let mut need = Some(need);
        self.run_all(|state| next_needed(state, &mut need, polled));
    }

    /// Runs the tasks that were left for the outermost call, lets go of the lock for good, and wakes
    /// the background thread if there is work for it. Taking `self` would cost each miss a copy.
    #[inline(always)]
    pub(super) fn finish(&mut self) -> &mut Progress {
        while self.has_deferred_tasks && self.backlog.depth() == 0 {
            cold_path();
            self.has_deferred_tasks = false;
            self.clear_backlog();
        }
        let (store, has_work) = (self.store, self.has_backlog() || self.needs_polling());
        self.unlock_or_close();
        if has_work {
            store.bell().ring();
        }
        &mut self.progress
    }
}

/// The next task towards what other caches have asked for.
pub(super) fn next_demanded(state: &mut CacheState) -> Option<Task> {
    let mut need = state.demand.take();
    next_needed(state, &mut need, usize::MAX).inspect(|_| state.demand = need)
}

fn next_needed(state: &mut CacheState, need: &mut Option<Need>, polled: usize) -> Option<Task> {
    let left = (*need)?;
    let task = state.next_task_for_room(|_| Some(left.victims)).or_else(|| {
        state.poll(polled);
        state.next_task_for_room(|_| Some(left.victims))
    })?;
    if task.deregisters() {
        *need = left.less(task.len());
    }
    Some(task)
}
