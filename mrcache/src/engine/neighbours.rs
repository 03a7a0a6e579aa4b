//! Getting other caches to unpin.
//!
//! The caller may hold any lock of another library, so it never runs that library's registrar. It
//! leaves a demand for the other cache's background thread, and waits a bounded time for it. A
//! cache without such a thread meets the demand in its own next miss, slow hit or `reclaim`.

use super::process::{may_wait, reclaim, stores, wait_for_tasks};
use super::store::Store;
use crate::base::time::{now, wait_by};
use crate::policy::Reclaimer;
use crate::policy::{Need, Victims};
use crate::terms::{Error, ErrorKind};
use mrcache_process::{event_readers, gate, let_reader_finish, wait_at_most};
use std::time::Duration;
use std::{mem, ptr};

/// How long a request waits that would otherwise fail.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(1);
/// How long it waits for room under the shared limit, which it can do without.
const SHORT_WAIT: Duration = Duration::from_millis(100);
/// Once a short wait for a cache has been in vain, there are none for this long.
const BACK_OFF: Duration = Duration::from_secs(10);
/// A demand for the shared room takes at least this fraction of the difference between the two
/// caches' shares, so that few are needed.
const LEVELLING: usize = 8;

/// Every store but `ours`.
pub(super) fn others(ours: &'static Store) -> impl Iterator<Item = &'static Store> {
    stores().filter(move |store| !ptr::eq(*store, ours))
}

/// Leaves a demand with another store, and returns whether there is a thread to meet it.
pub(super) fn demand(store: &'static Store, need: Need) -> bool {
    let mut state = store.lock();
    if state.reclaimer == Reclaimer::Closed {
        return false;
    }
    state.demand = Some(state.demand.map_or(need, |earlier| Need {
        victims: if earlier.victims == need.victims { need.victims } else { Victims::Any },
        entries: earlier.entries.max(need.entries),
        bytes: earlier.bytes.max(need.bytes),
    }));
    store.set_in_demand(state.reclaimer == Reclaimer::Callers);
    let has_thread = state.reclaimer == Reclaimer::Background && !store.is_background();
    drop(state);
    store.raise_alarm();
    has_thread && gate::is_open()
}

/// Waits until a store has done what it can for the demands so far, and returns whether it has.
pub(super) fn wait_for(store: &'static Store, deadline: Duration) -> bool {
    let is_met = || {
        let state = store.lock();
        state.demand.is_none() || state.reclaimer != Reclaimer::Background
    };
    wait_by(deadline, is_met) && wait_for_tasks(store, deadline)
}

/// Gets room for `cost` under the shared limit from the caches that have the most of it.
#[cold]
pub(super) fn ask_for_room(ours: &'static Store, cost: usize) {
    let (deadline, share) =
        (now() + SHORT_WAIT, |store: &'static Store| store.lock().budget.share());
    while let Some(theirs) = others(ours).max_by_key(|store| share(store)) {
        let state = ours.lock();
        let (is_crowded_out, excess, own) =
            (state.budget.is_crowded_out(cost), state.budget.excess(cost), state.budget.share());
        drop(state);
        let before = share(theirs);
        let bytes =
            theirs.lock().budget.bytes_for(excess.max(before.saturating_sub(own) / LEVELLING));
        if !is_crowded_out
            || !demand(theirs, Need { victims: Victims::Bytes, entries: 1, bytes })
            || now() < theirs.lock().slow_until
        {
            return;
        }
        if !wait_for(theirs, deadline) {
            theirs.lock().slow_until = now() + BACK_OFF;
            return;
        }
        if share(theirs) >= before {
            return;
        }
    }
}

/// Has every open cache deregister what is retired and not held. It goes on after a failure, and
/// returns the first. Only a cache that has no thread of its own is worked on by the caller.
pub(crate) fn reclaim_everywhere() -> Result<(), Error> {
    let_reader_finish();
    event_readers().wait(); // An event may have retired an entry and not yet queued it.
    let reclaim_in = |store: &'static Store| {
        let reclaimer = store.lock().reclaimer;
        match reclaimer {
            _ if gate::is_exiting() => Ok(()),
            Reclaimer::Background => have_reclaimed(store),
            Reclaimer::Callers => reclaim(store, true),
            Reclaimer::Closed => Ok(()),
        }
    };
    stores().map(reclaim_in).fold(Ok(()), Result::and)
}

/// Wakes a store's thread for its backlog, and waits for as long as that gets on with it.
fn have_reclaimed(store: &'static Store) -> Result<(), Error> {
    let failures = store.counters().failed_deregistrations;
    let mut state = store.lock();
    state.collect(usize::MAX);
    state.poll(usize::MAX);
    let mut begun = state.backlog.begun();
    // An entry that is released while the registrar is told of it has two tasks.
    let last = begun + 2 * state.backlog.tasks() as u64;
    drop(state);
    let is_done = || {
        let state = store.lock();
        let (backlog, is_closed) = (&state.backlog, state.reclaimer != Reclaimer::Background);
        let is_done = (backlog.len() == 0 || backlog.begun() >= last) && backlog.has_ended(last);
        drop(state);
        if !is_done {
            store.raise_alarm();
        }
        is_done || is_closed
    };
    if !is_done() && may_wait() {
        while !wait_at_most(LONG_WAIT, is_done) {
            if mem::replace(&mut begun, store.lock().backlog.begun()) == begun {
                let message = "a cache's registrar has not returned from a call for a second";
                return Err(Error::new(ErrorKind::StillHeld, message));
            }
        }
    }
    if store.counters().failed_deregistrations > failures {
        let message = "a deregistration has failed on its cache's thread; the log has the cause";
        return Err(Error::new(ErrorKind::RegistrarFailed, message));
    }
    Ok(())
}
