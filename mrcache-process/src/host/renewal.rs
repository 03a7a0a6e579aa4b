//! Getting the gate ahead of the program's own fork and exit handlers.
//!
//! The latest handlers run first, both at exit and before a fork. So each cache adds ours again, to
//! come ahead of those with which its registrar takes its locks or tears down its device.

use super::loader_lock::outwait_loader;
use super::resident::at_exit;
use super::thread::Thread;
use crate::fork::handlers::{
    add_exit_handler_after_forks, add_fork_handlers, arm_fork_detection, before_exit,
    has_unfinished_fork,
};
use crate::sync::wait_at_most;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// No handler can be taken out again, so a program that opens caches for ever stops adding them.
const MOST_RENEWALS: usize = 1024;
static RENEWALS: AtomicUsize = AtomicUsize::new(0);

/// Gets the gate ahead of all the fork and exit handlers that there are now. Not for a request.
pub fn renew_handlers() -> io::Result<()> {
    arm_fork_detection()?;
    if RENEWALS.load(Relaxed) < MOST_RENEWALS {
        at_exit(before_exit)?;
        if !has_unfinished_fork() || can_add_handlers_during_a_fork() {
            add_fork_handlers()?;
        } else {
            add_fork_handlers_on_a_thread()?;
        }
        RENEWALS.fetch_add(1, Relaxed);
    }
    Ok(())
}

/// Gets the gate ahead of the exit handlers that have been added since [`renew_handlers`]. It suits
/// a request: if a fork is under way, the end of that fork does it.
pub fn renew_exit_handler() {
    if RENEWALS.load(Relaxed) < MOST_RENEWALS {
        add_exit_handler_after_forks();
    }
}

/// The caller may be inside a fork's handler, or hold a lock that one is waiting for. The thread then
/// adds the handlers as soon as that fork has ended, and otherwise at once.
fn add_fork_handlers_on_a_thread() -> io::Result<()> {
    static ADDED: AtomicUsize = AtomicUsize::new(0);
    let before = ADDED.load(SeqCst);
    let add = || {
        _ = add_fork_handlers(); // The earlier ones are still there.
        ADDED.fetch_add(1, SeqCst);
    };
    let thread = outwait_loader(|| Thread::spawn_with_stack(c"mrcache-atfork", 64 << 10, add))?;
    wait_at_most(Duration::from_millis(200), || ADDED.load(SeqCst) != before);
    thread.detach();
    Ok(())
}

/// musl, and glibc before 2.36, hold the lock of their list while they run the handlers.
fn can_add_handlers_during_a_fork() -> bool {
    cfg_select! {
        target_env = "gnu" => {
            // SAFETY: it returns a static C string, such as "2.36".
            let version = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
            let numbers = version.to_str().unwrap_or_default().split('.');
            numbers.map(|it| it.parse().unwrap_or(0)).ge([2, 36])
        }
        _ => false,
    }
}
