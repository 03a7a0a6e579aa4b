//! The handlers through which libc's `fork` and `exit` work the gate. All of the library shares them.
//!
//! The latest handlers run first, both at exit and before a fork. So each cache adds them again, to
//! come ahead of those with which its registrar takes its locks or tears down its device. They
//! must therefore bear being called many times around one fork.

use super::generation::{arm_fork_detection, gate, wipe};
use crate::host::resident::{at_exit, at_exit_in_request};
use crate::host::thread::Thread;
use crate::lockfree::listeners::Listeners;
use crate::os::heap::NoMemory;
use crate::sync::wait_at_most;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

/// No handler can be taken out again, so a program that opens caches for ever stops adding them.
const MOST_RENEWALS: usize = 1024;
static RENEWALS: AtomicUsize = AtomicUsize::new(0);
static OWES_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);

static LISTENERS: Listeners<ForkStage> = Listeners::new();
/// It is not zero during a fork. In a child it never is, as nothing says when the last handler ends.
static UNFINISHED_FORKS: AtomicUsize = AtomicUsize::new(0);

/// When a listener of [`on_fork`] is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ForkStage {
    /// Once the gate is shut, and the calls that were under way have ended.
    Before,
    /// Afterwards in the parent, perhaps several times.
    InParent,
    /// In the child, perhaps several times.
    InChild,
}

/// Has libc's `fork` call `listener` from now on. It takes no lock, so it suits a request.
pub fn on_fork(listener: fn(ForkStage)) -> io::Result<()> {
    arm_fork_detection()?;
    Ok(LISTENERS.add(listener).then_some(()).ok_or(NoMemory)?)
}

/// Gets the gate ahead of all the fork and exit handlers that there are now. Not for a request.
pub fn renew_handlers() -> io::Result<()> {
    arm_fork_detection()?;
    if RENEWALS.load(Relaxed) < MOST_RENEWALS {
        at_exit(before_exit)?;
        if UNFINISHED_FORKS.load(SeqCst) == 0 || can_add_handlers_during_a_fork() {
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
    OWES_EXIT_HANDLER.store(RENEWALS.load(Relaxed) < MOST_RENEWALS, SeqCst);
    add_owed_exit_handler();
}

fn add_owed_exit_handler() {
    if OWES_EXIT_HANDLER.load(SeqCst) && at_exit_in_request(before_exit) {
        OWES_EXIT_HANDLER.store(false, SeqCst);
    }
}

pub(super) fn add_fork_handlers() -> Result<(), NoMemory> {
    // SAFETY: they are safe functions, and glibc forgets them if their library is unloaded.
    let errno = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    if errno == 0 { Ok(()) } else { Err(NoMemory) }
}

/// The caller may be inside a fork's handler, or hold a lock that one is waiting for. The thread then
/// adds the handlers as soon as that fork has ended, and otherwise at once.
fn add_fork_handlers_on_a_thread() -> io::Result<()> {
    static ADDED: AtomicUsize = AtomicUsize::new(0);
    let before = ADDED.load(SeqCst);
    let thread = Thread::spawn_with_stack(c"mrcache-atfork", 64 << 10, || {
        _ = add_fork_handlers(); // The earlier ones are still there.
        ADDED.fetch_add(1, SeqCst);
    })?;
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

extern "C" fn before() {
    UNFINISHED_FORKS.fetch_add(1, SeqCst);
    if gate().begin_fork() {
        LISTENERS.call(ForkStage::Before);
    }
}

extern "C" fn in_parent() {
    LISTENERS.call(ForkStage::InParent);
    gate().end_fork();
    _ = UNFINISHED_FORKS.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
    add_owed_exit_handler();
}

extern "C" fn in_child() {
    wipe();
    OWES_EXIT_HANDLER.store(false, SeqCst); // The lock of libc's list may have been inherited.
    LISTENERS.call(ForkStage::InChild);
}

extern "C" fn before_exit() {
    gate().begin_exit();
}
