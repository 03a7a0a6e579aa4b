//! The thread on which the library has been called.

/// A number that is not 0, and that no other live thread has. Safe on the event path.
#[inline]
pub fn this_thread() -> usize {
    // SAFETY: no preconditions. It only reads the thread pointer.
    unsafe { libc::pthread_self() as usize }
}
