//! The thread that reads whatever code nobody should wait for. It runs only while there is some.

use super::{read_all, read_new, rings};
use crate::hook::{unread, verdict};
use crate::patch::text::Text;
use mrcache_process::{PerProcess, Thread, nap};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// The thread, while it runs. Nobody else waits for the lock.
static RUNNING: PerProcess<Mutex<Option<Thread>>> = PerProcess::new();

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
    let Ok(running) = RUNNING.get() else { return false };
    let Ok(mut thread) = running.try_lock() else { return true };
    if thread.is_none() {
        *thread = Thread::spawn(c"mrcache-search", move || run(running, hooked)).ok();
    }
    thread.is_some()
}

fn run(running: &Mutex<Option<Thread>>, hooked: &[Text]) {
    let read = || {
        unread::take_all(|has_gaps| read_all(hooked, usize::MAX, has_gaps))?;
        // SAFETY: there is one such thread at a time.
        unsafe { unread::take_each(|code| read_new(code, hooked).and_then(|()| rings::look(false).map(drop))) }
    };
    while has_work() {
        // Hits go on once the doubt is resolved, so after a failure they must find nothing.
        if let Err(why) = unread::DOUBT.resolve(|| read().inspect_err(|_| verdict::flush())) {
            mrcache_log::warn!(%why, "the program's code cannot be searched for system calls just now");
            nap(Duration::from_millis(100));
            break;
        }
    }
    // If more has come since, the next request starts another thread.
    running.lock().unwrap_or_else(PoisonError::into_inner).take().into_iter().for_each(Thread::join);
}
