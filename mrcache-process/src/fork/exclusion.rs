//! Keeping `fork` out of the middle of our calls to the dynamic loader, and to `atexit`.
//!
//! A child would inherit libc's lock or half of a `dlopen`, and then hang or crash when it opens a
//! cache. So the forking thread and the working thread each announce themselves, and then wait for
//! the other to be absent. Both waits are bounded, so this cannot close a cycle with anyone's locks.

use super::handlers::ForkHandlers;
use crate::os::heap::NoMemory;
use crate::os::kernel::nap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// How many threads are inside [`without_forks`], and how many are inside `fork`.
static WORKING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

const PATIENCE_MS: u32 = 5000;

/// Runs `body` while no other thread forks. It must not call this again.
pub fn without_forks<T, E: From<NoMemory>>(body: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    static HANDLERS: ForkHandlers = ForkHandlers::new(before, in_parent, Some(in_child));
    HANDLERS.add()?;
    WORKING.fetch_add(1, SeqCst);
    for _ in (0..PATIENCE_MS).take_while(|_| FORKING.load(SeqCst) != 0) {
        leave(&WORKING);
        nap(Duration::from_millis(1));
        WORKING.fetch_add(1, SeqCst);
    }
    let result = body();
    leave(&WORKING);
    result
}

/// Takes one off a count. That is already zero if this thread forked from a signal handler.
fn leave(count: &AtomicUsize) {
    _ = count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

extern "C" fn before() {
    FORKING.fetch_add(1, SeqCst);
    for _ in (0..PATIENCE_MS).take_while(|_| WORKING.load(SeqCst) != 0) {
        nap(Duration::from_millis(1));
    }
}

extern "C" fn in_parent() {
    leave(&FORKING);
}

extern "C" fn in_child() {
    FORKING.store(0, SeqCst);
    WORKING.store(0, SeqCst);
}
