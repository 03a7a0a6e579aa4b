//! The handlers through which libc's `fork` and `exit` work the gate. All of the library shares them.
//!
//! Each cache adds them again, so they must bear being called many times around one fork.

use super::page::{gate, wipe, wipe_on_fork};
use super::pass::{Pass, is_forking};
use crate::lockfree::listeners::Listeners;
use crate::os::heap::NoMemory;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// How long [`without_forks`] waits for a fork to end.
const WAIT_FOR_FORK: Duration = Duration::from_secs(1);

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

/// Arranges for forks to be noticed, and to shut the gate. An error means that some might not be.
pub fn arm_fork_detection() -> io::Result<()> {
    // Racing callers add the handlers twice, which is harmless. A lock could be inherited held.
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    static ARMED: AtomicBool = AtomicBool::new(false);
    if ARMED.load(Acquire) {
        return Ok(());
    }
    if !HAS_HANDLERS.load(Acquire) {
        add_fork_handlers()?;
        HAS_HANDLERS.store(true, Release);
    }
    wipe_on_fork()?;
    ARMED.store(true, Release);
    Ok(())
}

/// Has libc's `fork` call `listener` from now on. It takes no lock, so it suits a request.
pub fn on_fork(listener: fn(ForkStage)) -> io::Result<()> {
    arm_fork_detection()?;
    Ok(LISTENERS.add(listener).then_some(()).ok_or(NoMemory)?)
}

/// Runs `body`, which takes a lock of libc's, while no other thread forks.
///
/// It waits up to a second for a fork that is under way, so it is for opening and not for a request.
pub fn without_forks<T, E: From<NoMemory>>(body: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    // Where only the advice is refused, libc's forks are noticed all the same.
    if arm_fork_detection().is_err_and(|error| error.raw_os_error() == Some(libc::ENOMEM)) {
        return Err(NoMemory.into());
    }
    let (gate, start) = (gate(), Instant::now());
    let is_futile = || gate.is_waiting_for_caller() || gate.is_fork_stuck.load(Relaxed);
    let _pass = Pass::after_forks(WAIT_FOR_FORK, is_futile);
    gate.is_fork_stuck.fetch_or(start.elapsed() >= WAIT_FOR_FORK && is_forking(), Relaxed);
    body()
}

/// Gets the gate ahead of all the exit handlers that there are now, once `keep_library_loaded` has
/// been called. It waits for no fork, and returns `false` if one is under way or there is no memory.
pub fn add_exit_handler() -> bool {
    // SAFETY: the handler stays mapped.
    Pass::unless_forking().is_some_and(|_pass| unsafe { libc::atexit(before_exit) } == 0)
}

/// As [`add_exit_handler`], but if a fork is under way, the end of that fork does it.
pub(crate) fn add_exit_handler_after_forks() {
    OWES_EXIT_HANDLER.store(true, SeqCst);
    add_owed_exit_handler();
}

fn add_owed_exit_handler() {
    if OWES_EXIT_HANDLER.load(SeqCst) && add_exit_handler() {
        OWES_EXIT_HANDLER.store(false, SeqCst);
    }
}

/// Whether adding fork handlers now might have to wait for a fork.
pub(crate) fn has_unfinished_fork() -> bool {
    UNFINISHED_FORKS.load(SeqCst) != 0
}

pub(crate) fn add_fork_handlers() -> Result<(), NoMemory> {
    // SAFETY: they are safe functions, and glibc forgets them if their library is unloaded.
    let errno = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    if errno == 0 { Ok(()) } else { Err(NoMemory) }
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

pub(crate) extern "C" fn before_exit() {
    gate().begin_exit();
}
