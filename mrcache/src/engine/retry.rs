//! Unpinning other memory for a registrar that has run out, so that a miss can try again.

use super::neighbours::{LONG_WAIT, demand, others, wait_for};
use super::process::{may_wait, stores, wait_for_tasks};
use super::store::Store;
use crate::base::time::now;
use crate::policy::{Need, Victims};
use crate::registrar::Shortage;
use mrcache_process::lock_limit;
use std::time::Duration;
use std::{mem, ptr};

/// Other threads may take the room that a round has made, so there are many.
const ROUNDS: u32 = 64;

/// What one request has tried so far.
#[derive(Default)]
pub(super) struct Retry {
    round: u32,
    /// Whether it has had its one more try with nothing unpinned.
    has_tried_again: bool,
    /// The end of all its waits for other caches.
    deadline: Option<Duration>,
}

impl Retry {
    /// Unpins as much as a request of `len` bytes would pin, and twice as much each time. Returns
    /// whether it is worth another try: something has gone since the process's count was `unpins`.
    #[cold]
    pub(super) fn make_room(
        &mut self,
        store: &'static Store,
        shortage: Shortage,
        len: usize,
        unpins: u64,
    ) -> bool {
        if self.round == ROUNDS {
            return false;
        }
        let (factor, is_shared) =
            (1_usize << self.round.min(40), shortage != Shortage::Registrations);
        let victims =
            if shortage == Shortage::DeviceWindow { Victims::Devices } else { Victims::Any };
        let need = Need {
            victims,
            entries: factor,
            bytes: if is_shared { len.saturating_mul(factor) } else { 0 },
        };
        let largest =
            (shortage == Shortage::Memory).then(|| largest_near_lock_limit(store, len)).flatten();
        let has_moved = || store.shared().unpins() != unpins;
        let is_worth_a_try = largest.is_some_and(|largest| self.ask([largest].into_iter(), need, has_moved))
            || shed(store, need)
            || is_shared && self.ask(others(store), need, has_moved)
            || has_moved()
            // A device may give back what has been deregistered a little later.
            || !mem::replace(&mut self.has_tried_again, true);
        self.round = if is_worth_a_try { self.round + 1 } else { ROUNDS };
        is_worth_a_try
    }

    /// Asks other caches in turn, until something has been unpinned.
    fn ask(
        &mut self,
        mut stores: impl Iterator<Item = &'static Store>,
        need: Need,
        has_moved: impl Fn() -> bool,
    ) -> bool {
        let deadline = *self.deadline.get_or_insert_with(|| now() + LONG_WAIT);
        stores.any(|store| demand(store, need) && wait_for(store, deadline) && has_moved())
    }
}

/// Unpins in the request's own cache, or else waits for the threads that are doing so.
fn shed(store: &'static Store, need: Need) -> bool {
    let mut state = store.lock();
    state.shed(need, usize::MAX);
    let is_busy = state.backlog.is_running();
    state.finish().deregistered > 0
        || is_busy && may_wait() && wait_for_tasks(store, now() + LONG_WAIT)
}

/// The cache that pins the most, if that is another, and the caches are near a lock limit.
fn largest_near_lock_limit(ours: &'static Store, len: usize) -> Option<&'static Store> {
    let pinned = |store: &&'static Store| store.lock().counters.pinned_bytes;
    let largest = stores().max_by_key(pinned).filter(|largest| !ptr::eq(*largest, ours))?;
    let total = stores().fold(0_u64, |sum, store| sum.saturating_add(pinned(&store)));
    lock_limit()
        .filter(|limit| total.saturating_add(len as u64) > *limit as u64 / 2)
        .map(|_| largest)
}
