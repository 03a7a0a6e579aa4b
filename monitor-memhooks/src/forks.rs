//! Keeping `fork` out of the middle of an installation.
//!
//! A child would inherit the loader's lock or half of a `dlopen`, and hang or crash at its own
//! start. Each side announces itself and then looks for the other. Both waits are bounded, so
//! this cannot close a cycle with anyone's locks.

use monitor_core::Refusal;
use monitor_core::internal::heap::NoMemory;
use monitor_core::internal::nap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

static INSTALLING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

const PATIENCE_MS: u32 = 5000;

/// Runs `body` while no other thread forks.
pub(crate) fn held_off<T>(body: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    static ARMED: AtomicBool = AtomicBool::new(false);
    if !ARMED.load(SeqCst) {
        // SAFETY: the handlers only count and sleep. Racing callers add them twice, harmlessly.
        if unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) } != 0 {
            return Err(NoMemory.into());
        }
        ARMED.store(true, SeqCst);
    }
    INSTALLING.fetch_add(1, SeqCst);
    for _ in (0..PATIENCE_MS).take_while(|_| FORKING.load(SeqCst) != 0) {
        leave(&INSTALLING);
        nap(Duration::from_millis(1));
        INSTALLING.fetch_add(1, SeqCst);
    }
    let result = body();
    leave(&INSTALLING);
    result
}

/// The count is already zero if this thread forked from a signal handler.
fn leave(count: &AtomicUsize) {
    _ = count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

extern "C" fn before() {
    FORKING.fetch_add(1, SeqCst);
    for _ in (0..PATIENCE_MS).take_while(|_| INSTALLING.load(SeqCst) != 0) {
        nap(Duration::from_millis(1));
    }
}

extern "C" fn in_parent() {
    leave(&FORKING);
}

extern "C" fn in_child() {
    FORKING.store(0, SeqCst);
    INSTALLING.store(0, SeqCst);
}
