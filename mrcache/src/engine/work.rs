//! Running chores: telling the registrar of retirements, and deregistering.
//!
//! Chores run one at a time with the lock let go, so any number of threads share a backlog, and
//! each can stop when it has paid its share. A registrar may call the cache from inside a chore.
//! Such a call runs chores too, but a call from inside one of those runs none, so the stack stays
//! short however long the backlog is.

use super::store::{Desk, Locked, Stage, Store};
use crate::books::{Aim, Books, Chore, Need};
use crate::terms::Error;
use monitor_core::support::is_inside_subscriber;
use std::mem;

/// A thread that is inside this many chores begins no more of its own accord.
const DEEPEST: usize = 2;
/// How many retired entries a request takes out of the table at most.
const COLLECTED: usize = 256;
/// How many watched entries it looks at.
const POLLED: usize = 2;
/// How many chores of a pressing backlog it runs beside a background thread. That is more than it
/// can add, so the backlog cannot outgrow a slow registrar.
const HELPING: usize = 4;
/// And how many of any backlog, where there is no such thread.
const ALONE: usize = 32;

/// What some chores have come to.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) deregistered: usize,
    /// The first failure. All are counted and logged, so most callers drop this.
    failure: Option<Error>,
}

impl Progress {
    pub(super) fn result(self) -> Result<(), Error> {
        self.failure.map_or(Ok(()), Err)
    }
}

/// One call's work on a store: its lock, and what has been done so far.
pub(super) struct Work {
    store: &'static Store,
    /// `None` only while a chore runs.
    desk: Option<Locked>,
    progress: Progress,
}

impl Work {
    #[inline]
    pub(super) fn on(store: &'static Store) -> Self {
        Self { store, desk: Some(store.lock()), progress: Progress::default() }
    }

    #[inline]
    pub(super) fn desk(&mut self) -> &mut Desk {
        self.desk.get_or_insert_with(|| self.store.lock())
    }

    /// Runs `wait` with the lock let go.
    pub(super) fn unlocked<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.desk = None;
        wait()
    }

    /// Whether the caller is so deep in its registrar's callbacks that it must begin no chore.
    #[inline]
    pub(super) fn is_too_deep(&mut self) -> bool {
        self.desk().backlog().depth() >= DEEPEST
    }

    /// Runs one chore.
    #[inline]
    pub(super) fn run(&mut self, chore: Chore) {
        self.desk = None;
        let (store, only_tells) = (self.store, !chore.deregisters());
        let done = chore.run(|| !store.is_background() || store.commons().is_gate_open());
        let mut desk = store.lock();
        desk.finish(&done);
        // The entry is back in the backlog, which a cache that has closed meanwhile will not clear.
        desk.is_owing |= only_tells && desk.stage == Stage::Closed;
        if done.is_deregistration() {
            store.commons().count_unpin();
            self.progress.deregistered += 1;
        }
        match done.into_result() {
            Ok(()) => self.desk = Some(desk),
            Err(error) => {
                drop(desk);
                self.progress.failure.get_or_insert(error);
            }
        }
    }

    /// Runs the chores that `next` gives, until it gives none.
    #[inline]
    pub(super) fn run_all(&mut self, mut next: impl FnMut(&mut Desk) -> Option<Chore>) {
        if self.is_too_deep() {
            return;
        }
        // A subscriber runs on a thread of the library's too, which an exit must wait for and stop.
        let commons = self.store.commons();
        let at_work = is_inside_subscriber().then(|| commons.begin_work());
        while !(at_work.is_some() && commons.is_exiting())
            && let Some(chore) = next(self.desk())
        {
            self.run(chore);
        }
    }

    fn run_backlog(&mut self, most: usize) {
        let mut turns = 0..most;
        self.run_all(|desk| turns.next().and_then(|_| desk.next_chore()));
    }

    /// Runs the chores of all the entries that have been retired so far.
    pub(super) fn clear_backlog(&mut self) {
        self.desk().collect(usize::MAX);
        let chores = self.desk().backlog().chores();
        // An entry that is released while the registrar is told of it has two.
        self.run_backlog(2 * chores);
    }

    /// Pays one request's share of the backlog.
    #[inline]
    pub(super) fn pay_share(&mut self) {
        let desk = self.desk();
        desk.collect(COLLECTED);
        desk.poll(POLLED);
        let (stage, is_pressing) = (desk.stage, desk.backlog().is_pressing());
        match stage {
            Stage::Background if !is_pressing => {}
            Stage::Background => self.run_backlog(HELPING),
            Stage::Callers => {
                self.run_backlog(ALONE);
                let mut turns = 0..ALONE;
                self.run_all(|desk| turns.next().and_then(|_| next_demanded(desk)));
            }
            Stage::Closed if self.is_too_deep() => self.desk().is_owing = true,
            Stage::Closed => self.clear_backlog(),
        }
    }

    /// Unpins until the books no longer `lack` room. It stops sooner once it has seen to twice as
    /// much as an entry of `len` bytes, which is the most that such a request is made to pay.
    #[inline]
    pub(super) fn make_room(&mut self, len: usize, lack: impl Fn(&Books) -> Option<Aim>) {
        let mut need = Some(Need { aim: Aim::Any, entries: 2, bytes: len.saturating_mul(2) });
        self.run_all(|desk| {
            let left = need?;
            desk.make_room(&lack).inspect(|chore| need = left.less(chore.len()))
        });
    }

    /// Unpins what is needed, as far as it is retired or idle.
    pub(super) fn shed(&mut self, need: Need) {
        let mut need = Some(need);
        self.run_all(|desk| next_needed(desk, &mut need));
    }

    /// Ends the work, and lets go of the lock.
    #[inline]
    pub(super) fn end(mut self) -> Progress {
        while self.desk().is_owing && self.desk().backlog().depth() == 0 {
            self.desk().is_owing = false;
            self.clear_backlog();
        }
        let desk = self.desk();
        let has_work = desk.has_backlog() || desk.watched() > 0;
        if let Some(desk) = self.desk.take() {
            self.store.unlock(desk);
        }
        if has_work {
            self.store.bell().ring();
        }
        mem::take(&mut self.progress)
    }
}

/// The next chore towards what other caches have asked for.
pub(super) fn next_demanded(desk: &mut Desk) -> Option<Chore> {
    let mut need = desk.demand.take();
    next_needed(desk, &mut need).inspect(|_| desk.demand = need)
}

fn next_needed(books: &mut Books, need: &mut Option<Need>) -> Option<Chore> {
    let left = (*need)?;
    let chore = books.make_room(|_| Some(left.aim)).or_else(|| {
        books.poll(usize::MAX);
        books.make_room(|_| Some(left.aim))
    })?;
    if chore.deregisters() {
        *need = left.less(chore.len());
    }
    Some(chore)
}
