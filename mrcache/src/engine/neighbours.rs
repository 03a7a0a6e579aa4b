//! Getting other caches to unpin.
//!
//! The caller may hold any lock of another library, so it never runs that library's registrar. It
//! leaves a demand for the other cache's background thread, and waits a bounded time for it. A
//! cache without such a thread meets the demand in its own next miss, slow hit or `reclaim`.

use super::process::{may_wait, reclaim, stores, wait_for_chores};
use super::store::{Stage, Store};
use crate::base::time::{now, wait_until};
use crate::books::{Aim, Need};
use crate::terms::{Error, ErrorKind};
use mrcache_process::{event_readers, let_reader_finish};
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
    let mut desk = store.lock();
    if desk.stage == Stage::Closed {
        return false;
    }
    desk.demand = Some(desk.demand.map_or(need, |earlier| Need {
        aim: if earlier.aim == need.aim { need.aim } else { Aim::Any },
        entries: earlier.entries.max(need.entries),
        bytes: earlier.bytes.max(need.bytes),
    }));
    store.set_in_demand(desk.stage == Stage::Callers);
    let has_thread = desk.stage == Stage::Background && !store.is_background();
    drop(desk);
    store.raise_alarm();
    has_thread && store.commons().is_gate_open()
}

/// Waits until a store has done what it can for the demands so far, and returns whether it has.
pub(super) fn wait_for(store: &'static Store, deadline: Duration) -> bool {
    let is_met = || {
        let desk = store.lock();
        desk.demand.is_none() || desk.stage != Stage::Background
    };
    wait_until(deadline, is_met) && wait_for_chores(store, deadline)
}

/// Gets room for `cost` under the shared limit from the caches that have the most of it.
#[cold]
pub(super) fn ask_for_room(ours: &'static Store, cost: usize) {
    let (deadline, share) =
        (now() + SHORT_WAIT, |store: &'static Store| store.lock().budget().share());
    while let Some(theirs) = others(ours).max_by_key(|store| share(store)) {
        let desk = ours.lock();
        let (is_crowded_out, excess, own) =
            (desk.budget().is_crowded_out(cost), desk.budget().excess(cost), desk.budget().share());
        drop(desk);
        let before = share(theirs);
        let bytes =
            theirs.lock().budget().bytes_for(excess.max(before.saturating_sub(own) / LEVELLING));
        if !is_crowded_out
            || !demand(theirs, Need { aim: Aim::Bytes, entries: 1, bytes })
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
        let stage = store.lock().stage;
        match stage {
            _ if store.commons().is_exiting() => Ok(()),
            Stage::Background => have_reclaimed(store),
            Stage::Callers => reclaim(store, true),
            Stage::Closed => Ok(()),
        }
    };
    stores().map(reclaim_in).fold(Ok(()), Result::and)
}

/// Wakes a store's thread for its backlog, and waits for as long as that gets on with it.
fn have_reclaimed(store: &'static Store) -> Result<(), Error> {
    let failures = store.counters().failed_deregistrations;
    let mut desk = store.lock();
    desk.collect(usize::MAX);
    desk.poll(usize::MAX);
    let mut begun = desk.backlog().begun();
    // An entry that is released while the registrar is told of it has two chores.
    let last = begun + 2 * desk.backlog().chores() as u64;
    drop(desk);
    let is_done = || {
        let desk = store.lock();
        let (backlog, is_closed) = (desk.backlog(), desk.stage != Stage::Background);
        let is_done = (backlog.len() == 0 || backlog.begun() >= last) && backlog.has_ended(last);
        drop(desk);
        if !is_done {
            store.raise_alarm();
        }
        is_done || is_closed
    };
    if !is_done() && may_wait() {
        while !wait_until(now() + LONG_WAIT, is_done) {
            if mem::replace(&mut begun, store.lock().backlog().begun()) == begun {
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
