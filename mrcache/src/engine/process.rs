//! The stores of one process, and the calls that wait for other threads' tasks. A forked child
//! starts with no store.

use super::shared::Shared;
use super::store::Store;
use super::tasks::next_demanded;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::time::{now, wait_by};
use crate::index::Entry;
use crate::policy::{CacheState, Reclaimer};
use crate::record::StoreId;
use crate::terms::{Error, ErrorKind};
use monitor_core::support::is_inside_subscriber;
use mrcache_process::{PerProcess, event_readers, generation, let_reader_finish};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;
use std::{io, iter};

/// How long a call that promises to leave nothing half done waits for another thread's task.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Process {
    /// A hash table of the stores by their numbers. None is ever freed.
    chains: [Link<Store>; 32],
    store_count: AtomicUsize,
    shared: Shared,
}

impl Process {
    fn chain_of(&self, id: StoreId) -> &Link<Store> {
        &self.chains[id.number % self.chains.len()]
    }
}

fn members(chain: &Link<Store>) -> impl Iterator<Item = &'static Store> + use<> {
    iter::successors(chain.load(Acquire), |store| store.next())
}

static PROCESS: PerProcess<Process> = PerProcess::new();

/// Every store, open or not.
pub(super) fn stores() -> impl Iterator<Item = &'static Store> {
    PROCESS.peek().into_iter().flat_map(|process| &process.chains).flat_map(members)
}

/// The store of an entry, unless that is the parent's, in a forked child.
pub(super) fn store_of(entry: &Entry) -> Option<&'static Store> {
    let id = entry.record().store;
    members(PROCESS.peek()?.chain_of(id)).find(|store| store.id() == id)
}

/// A store that no cache is using.
pub(super) fn take_store() -> io::Result<&'static Store> {
    if let Some(store) = stores().find(|store| store.take()) {
        return Ok(store);
    }
    let process = PROCESS.get()?;
    let id =
        StoreId { generation: generation(), number: process.store_count.fetch_add(1, Relaxed) };
    Store::new(id, &process.shared).inspect(|store| process.chain_of(id).push(store, store.link()))
}

/// Whether the caller may wait for another thread's task. Inside a task or a subscriber it may
/// not, because the other registrar may in turn be waiting for that to return.
pub(super) fn may_wait() -> bool {
    !is_inside_subscriber() && stores().all(|store| store.lock().backlog.depth() == 0)
}

/// Waits until the tasks that are under way in `store` have ended, and returns whether they have.
pub(super) fn wait_for_tasks(store: &'static Store, deadline: Duration) -> bool {
    let begun = store.lock().backlog.begun();
    wait_by(deadline, || store.lock().backlog.has_ended(begun))
}

/// Deregisters the retired entries that nobody holds, and what is idle beyond the limits. It leaves
/// nothing half done on other threads if it [`may_wait`]. It goes on after a failure, and returns
/// the first. A caller who does not keep the cache open passes `is_visitor`.
pub(super) fn reclaim(store: &'static Store, is_visitor: bool) -> Result<(), Error> {
    let_reader_finish();
    event_readers().wait(); // An event may have retired an entry and not yet queued it.
    let (mut state, mut is_settled) = (store.lock(), true);
    store.recover(&mut state);
    // Another thread that was telling the registrar of an entry may put it back in the backlog.
    for _ in 0..2 {
        if is_visitor && state.reclaimer == Reclaimer::Closed {
            break;
        }
        state.poll(usize::MAX);
        state.clear_backlog();
        state.run_all(|state| state.next_task_for_room(CacheState::surplus));
        if state.reclaimer == Reclaimer::Callers {
            state.run_all(next_demanded);
        }
        if !state.backlog.is_running() || !state.unlocked(|_| may_wait()) {
            break;
        }
        is_settled = is_settled && state.unlocked(|_| wait_for_tasks(store, now() + PATIENCE));
    }
    if state.is_too_deep() && state.reclaimer == Reclaimer::Closed {
        state.has_deferred_tasks = true;
    }
    state.finish().result()?;
    let message = "a deregistration on another thread has not returned in a minute";
    if is_settled { Ok(()) } else { Err(Error::new(ErrorKind::StillHeld, message)) }
}
