//! Lets the hooks tell the monitor that listens to the kernel about a `munmap` that they report
//! themselves, so that the call need not also wait for that monitor's thread. On the event path.

use crate::AddrRange;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

static LISTENER: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

/// Names the one function that [`before_munmap`] calls. It runs on the event path.
pub fn on_munmap(listener: fn(AddrRange)) {
    LISTENER.store(listener as *mut (), Relaxed);
}

/// The calling thread is about to unmap `range`. It has published an event on it, and will
/// publish another after the call, whatever the result.
#[inline]
pub fn before_munmap(range: AddrRange) {
    let listener = LISTENER.load(Relaxed);
    if !listener.is_null() {
        // SAFETY: only `on_munmap` stores, and it stores such a function.
        let listener = unsafe { std::mem::transmute::<*mut (), fn(AddrRange)>(listener) };
        listener(range);
    }
}
