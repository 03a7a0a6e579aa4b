//! What the caches do when their host forks or exits, and when one of its threads ends.

use super::process::{shared, stores};
use super::store::Store;
use crate::base::thread::{ThreadEnd, around_forks, thread_pointer};
use crate::base::time::{now, wait_until};
use crate::policy::Reclaimer;
use crate::terms::Error;
use monitor_core::{Event, notify};
use mrcache_process::{arm_fork_detection, at_exit, keep_library_loaded, kernel_version};
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

/// No handler can be taken out again, so a program that opens caches for ever stops adding them.
const MOST_HANDLERS: usize = 1024;
/// How long a fork waits for a store's lock, which its own thread has if it forks in a signal handler.
const LOCK_WAIT: Duration = Duration::from_secs(1);

pub(super) static THREAD_END: ThreadEnd = ThreadEnd::new(leave_seats);
static HANDLERS: AtomicUsize = AtomicUsize::new(0);
/// The thread whose fork has been prepared for, or 0. It spares the repeated handlers their work.
/// A child does not clear it.
static FORKING: AtomicUsize = AtomicUsize::new(0);
static FORKS_SHARE_PINS: AtomicBool = AtomicBool::new(false);

/// Adds the handlers for a new cache. Forked children inherit them.
///
/// The latest handlers run first, both at exit and before a fork. So each cache adds its own, to
/// come ahead of those with which its registrar tears down its device or takes its locks.
pub(crate) fn join_host() -> Result<(), Error> {
    keep_library_loaded().map_err(Error::no_memory)?;
    THREAD_END.prepare().map_err(|cause| Error::system("cannot create a pthread key", &cause))?;
    // Before Linux 5.12 a fork may share pinned pages with the child, and the parent's next write
    // then moves it to a copy that is not pinned. There, every fork is an event on everything.
    FORKS_SHARE_PINS.store(kernel_version().is_none_or(|version| version < (5, 12)), Relaxed);
    let cannot_fork = |cause: std::io::Error| Error::system("cannot prepare for forks", &cause);
    arm_fork_detection().map_err(cannot_fork)?;
    if HANDLERS.load(Relaxed) < MOST_HANDLERS {
        at_exit(before_exit).map_err(Error::no_memory)?;
        // Before glibc 2.36, a fork's handler hangs if it adds another.
        if FORKING.load(Relaxed) == 0 {
            around_forks(before_fork, after_fork).map_err(cannot_fork)?;
        }
        HANDLERS.fetch_add(1, Relaxed);
    }
    Ok(())
}

/// Gets ahead of the exit handlers that a registrar has added since its cache was opened.
pub(super) fn renew_exit_handler() {
    if HANDLERS.load(Relaxed) < MOST_HANDLERS {
        _ = at_exit(before_exit); // The earlier one is still there.
    }
}

extern "C" fn leave_seats(_: *mut c_void) {
    stores().filter_map(|store| store.index().seats().own()).for_each(|seat| seat.leave());
}

/// Keeps the background threads out of libraries whose destructors are about to run.
extern "C" fn before_exit() {
    if let Some(shared) = shared().filter(|shared| shared.begin_exit())
        && !stores().any(Store::is_background)
    {
        shared.wait_for_workers();
    }
}

/// Keeps the background threads out of the registrars, whose locks the child would find taken.
extern "C" fn before_fork() {
    let Some(shared) = shared() else { return };
    shared.begin_fork();
    if FORKING.swap(mark(), Relaxed) != mark() {
        if !stores().any(Store::is_background) {
            shared.wait_for_workers();
        }
        stores().for_each(unpin);
        report_shared_pins();
    }
}

extern "C" fn after_fork() {
    let Some(shared) = shared() else { return };
    FORKING.store(0, Relaxed);
    report_shared_pins();
    shared.end_fork();
}

/// Names the calling thread in this process. A child's first fork must not pass for its parent's.
fn mark() -> usize {
    thread_pointer() ^ (std::process::id() as usize).rotate_right(u32::BITS / 2)
}

fn report_shared_pins() {
    if FORKS_SHARE_PINS.load(Relaxed) {
        notify(Event::ANYTHING);
    }
}

/// Deregisters all that is idle, if the cache has `fork=unpin`.
fn unpin(store: &'static Store) {
    if store.unpins_at_fork() && wait_until(now() + LOCK_WAIT, || !store.is_locked()) {
        let mut state = store.lock();
        // A registrar that forks from inside a task may hold its own lock.
        if state.reclaimer != Reclaimer::Closed && state.backlog.depth() == 0 {
            state.evict_all();
            state.clear_backlog();
        }
        state.finish();
    }
}
