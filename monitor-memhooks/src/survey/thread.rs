//! The thread that has whatever code nobody should wait for read. It runs only while there is some.
//!
//! The program may close any descriptor at any time, and its POSIX locks on a file end with any
//! `close` of that file. So this thread opens nothing. It leaves each step to another, which has a
//! table of descriptors of its own, and which therefore must not log.

use super::{read_all, read_new, rings};
use crate::hook::{unread, verdict};
use crate::patch::text::Text;
use crate::refusal::failed;
use monitor_core::Refusal;
use mrcache_process::{
    PerProcess, Thread, copy_descriptors, is_loader_busy, leave_descriptors, nap, outwait_loader,
};
use std::ffi::CStr;
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const NAME: &CStr = c"mrcache-search";
const STACK: usize = 4 << 20;
/// How long after a failure the next try comes.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
struct State {
    running: Option<Thread>,
    failed_to_start: Option<Instant>,
}

/// Nobody but the thread waits for the lock.
static STATE: PerProcess<Mutex<State>> = PerProcess::new();

/// Has the unread code read, if there is any. Returns `false` if the thread cannot be started.
#[inline]
pub(crate) fn catch_up(hooked: &'static [Text]) -> bool {
    !has_work() || start(hooked)
}

#[inline]
fn has_work() -> bool {
    !unread::is_empty() || unread::DOUBT.is_raised()
}

#[cold]
fn start(hooked: &'static [Text]) -> bool {
    let Ok(shared) = STATE.get() else { return false };
    let Ok(mut state) = shared.try_lock() else { return true };
    if state.running.is_none() && state.failed_to_start.is_none_or(|at| at.elapsed() >= PAUSE) {
        state.running =
            Thread::spawn(NAME, move || run(shared, hooked)).inspect_err(note_no_thread).ok();
        state.failed_to_start = state.running.is_none().then(Instant::now);
    }
    state.running.is_some()
}

fn note_no_thread(error: &io::Error) {
    if !is_loader_busy(error) && !verdict::set_lacks_thread(true) {
        mrcache_log::warn!(error = %mrcache_process::heap::shown(error), "{}", verdict::NO_THREAD);
    }
}

fn on_another_thread(step: impl Fn() -> Result<bool, Refusal> + Sync) -> Result<bool, Refusal> {
    let outcome = outwait_loader(|| Thread::run(NAME, STACK, &step)).inspect_err(note_no_thread);
    let result = outcome.map_err(|error| failed("cannot start a thread", &error))?;
    verdict::set_lacks_thread(false);
    result
}

/// Runs `read`, and then looks for rings. Where the kernel refuses a thread its own table, the
/// program's has to do.
fn search(read: impl Fn() -> Result<bool, Refusal> + Sync) -> Result<bool, Refusal> {
    let is_read = on_another_thread(|| {
        // SAFETY: the search opens what it needs.
        unsafe { leave_descriptors() };
        read()
    })?;
    let look = || rings::look(false, || _ = copy_descriptors());
    Ok(is_read && (!rings::is_wanted() || on_another_thread(look)?))
}

fn run(state: &Mutex<State>, hooked: &[Text]) {
    let read = || {
        unread::take_all(|has_gaps| search(|| read_all(hooked, usize::MAX, has_gaps)))?;
        // SAFETY: there is one such thread at a time.
        unsafe {
            unread::take_each(|code| search(|| read_new(code, hooked).map(|()| true)).map(drop))
        }
    };
    while has_work() {
        // Hits go on once the doubt is resolved, so after a failure they must find nothing.
        if let Err(why) = unread::DOUBT.resolve(|| read().inspect_err(|_| verdict::flush())) {
            mrcache_log::warn!(%why, "the program's code cannot be searched for system calls just now");
            nap(PAUSE);
            break;
        }
    }
    // If more has come since, the next request starts another thread.
    state
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .running
        .take()
        .into_iter()
        .for_each(Thread::join);
}
