//! Keeping `fork` out of the middle of an installation.
//!
//! A child would inherit the loader's lock, half of a `dlopen`, or the decoder's half-built
//! tables, and hang or crash at its own start. Each side announces itself and then looks for the
//! other. Both waits are bounded, so this cannot close a cycle with anyone's locks.

use monitor_core::internal::nap;
use std::time::Duration;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

static INSTALLING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

const PATIENCE_MS: u32 = 5000;

/// Runs `body` while no other thread forks.
pub(crate) fn held_off<T>(body: impl FnOnce() -> T) -> T {
    static ARMED: AtomicBool = AtomicBool::new(false);
    if !ARMED.load(SeqCst) {
        // SAFETY: the handlers only count and sleep. Racing callers add them twice, harmlessly.
        let errno = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        ARMED.store(errno == 0, SeqCst);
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
