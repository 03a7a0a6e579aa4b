//! What the caches do when their host forks or exits, and when one of its threads ends.

use super::process::stores;
use super::store::Store;
use crate::policy::Reclaimer;
use crate::terms::Error;
use monitor_core::{Event, notify};
use mrcache_process::gate::{self, ForkStage};
use mrcache_process::{ThreadKey, fork_moves_pinned_pages, keep_library_loaded, wait_at_most};
use std::ffi::c_void;
use std::io;
use std::time::Duration;

pub(super) use gate::renew_exit_handler;

/// How long a fork waits for a store's lock, which its own thread has if it forks in a signal handler.
const LOCK_WAIT: Duration = Duration::from_secs(1);

/// A thread that has a seat sets it, so as to leave the seat at its end.
static THREAD_END: ThreadKey = ThreadKey::new(Some(leave_seats));

/// Does all that a request of the new cache must not, also in a forked child: whatever takes the
/// dynamic loader's lock or waits for a fork.
pub(crate) fn join_host() -> Result<(), Error> {
    let cannot_fork = |cause: io::Error| Error::system("cannot prepare for forks", &cause);
    keep_library_loaded().map_err(Error::no_memory)?;
    THREAD_END.create().map_err(|cause| Error::system("cannot create a pthread key", &cause))?;
    gate::on_fork(unpin_before).map_err(cannot_fork)?;
    if fork_moves_pinned_pages() {
        gate::on_fork(report_shared_pins).map_err(cannot_fork)?;
    }
    gate::renew_handlers().map_err(cannot_fork)
}

/// Has the calling thread leave its seats when it ends, and returns whether it will.
#[expect(unsafe_code)]
pub(super) fn leave_seats_at_thread_end() -> bool {
    // SAFETY: `leave_seats` does not use the pointer.
    unsafe { THREAD_END.set(std::ptr::dangling_mut()) }
}

extern "C" fn leave_seats(_: *mut c_void) {
    stores().filter_map(|store| store.index().seats().own()).for_each(|seat| seat.leave());
}

fn unpin_before(stage: ForkStage) {
    if stage == ForkStage::Before {
        stores().for_each(unpin);
    }
}

/// The hooks hear every kind of fork. This is for a cache that runs without them.
fn report_shared_pins(stage: ForkStage) {
    if stage != ForkStage::InChild {
        notify(Event::ANYTHING);
    }
}

/// Deregisters all that is idle, if the cache has `fork=unpin`.
fn unpin(store: &'static Store) {
    if store.unpins_at_fork() && wait_at_most(LOCK_WAIT, || !store.is_locked()) {
        let mut state = store.lock();
        // A registrar that forks from inside a task may hold its own lock.
        if state.reclaimer != Reclaimer::Closed && state.backlog.depth() == 0 {
            state.evict_all();
            state.clear_backlog();
        }
        state.finish();
    }
}
