//! The stores of one process, and the calls that wait for other threads' chores. A forked child
//! starts with no store.

use super::commons::Commons;
use super::store::{Stage, Store};
use super::work::{Work, next_demanded};
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::time::{now, wait_until};
use crate::terms::{Error, ErrorKind};
use monitor_core::support::is_inside_subscriber;
use mrcache_process::{PerProcess, event_readers, let_reader_finish};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;
use std::{io, iter};

/// How long a call that promises to leave nothing half done waits for another thread's chore.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Process {
    /// The newest store. Each leads to the one before, and none is ever freed.
    newest: Link<Store>,
    commons: Commons,
}

static PROCESS: PerProcess<Process> = PerProcess::new();

/// What the caches share, unless the process has never had one.
pub(super) fn commons() -> Option<&'static Commons> {
    PROCESS.peek().map(|process| &process.commons)
}

/// Every store, open or not.
pub(super) fn stores() -> impl Iterator<Item = &'static Store> {
    let newest = PROCESS.peek().and_then(|process| process.newest.load(Acquire));
    iter::successors(newest, |store| store.next())
}

/// A store that no cache is using.
pub(super) fn take_store() -> io::Result<&'static Store> {
    if let Some(store) = stores().find(|store| store.take()) {
        return Ok(store);
    }
    let process = PROCESS.get()?;
    Store::new(&process.commons).inspect(|store| process.newest.push(store, store.link()))
}

/// Whether the caller may wait for another thread's chore. Inside a chore or a subscriber it may
/// not, because the other registrar may in turn be waiting for that to return.
pub(super) fn may_wait() -> bool {
    !is_inside_subscriber() && stores().all(|store| store.lock().backlog().depth() == 0)
}

/// Waits until the chores that are under way in `store` have ended, and returns whether they have.
pub(super) fn wait_for_chores(store: &'static Store, deadline: Duration) -> bool {
    let begun = store.lock().backlog().begun();
    wait_until(deadline, || store.lock().backlog().has_ended(begun))
}

/// Deregisters the retired entries that nobody holds, and what is idle beyond the limits. It leaves
/// nothing half done on other threads if it [`may_wait`]. It goes on after a failure, and returns
/// the first. A caller who does not keep the cache open passes `is_visitor`.
pub(super) fn reclaim(store: &'static Store, is_visitor: bool) -> Result<(), Error> {
    let_reader_finish();
    event_readers().wait(); // An event may have retired an entry and not yet queued it.
    let (mut work, mut is_settled) = (Work::on(store), true);
    store.recover(work.desk());
    // Another thread that was telling the registrar of an entry may put it back in the backlog.
    for _ in 0..2 {
        if is_visitor && work.desk().stage == Stage::Closed {
            break;
        }
        work.desk().poll(usize::MAX);
        work.clear_backlog();
        work.run_all(|desk| desk.make_room(|books| books.surplus()));
        if work.desk().stage == Stage::Callers {
            work.run_all(next_demanded);
        }
        let backlog = work.desk().backlog();
        if backlog.has_ended(backlog.begun()) || !work.unlocked(may_wait) {
            break;
        }
        is_settled = is_settled && work.unlocked(|| wait_for_chores(store, now() + PATIENCE));
    }
    if work.is_too_deep() && work.desk().stage == Stage::Closed {
        work.desk().is_owing = true;
    }
    work.end().result()?;
    let message = "a deregistration on another thread has not returned in a minute";
    if is_settled { Ok(()) } else { Err(Error::new(ErrorKind::StillHeld, message)) }
}
