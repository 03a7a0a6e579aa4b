//! The atomics of the lock-free protocols. The model checker supplies its own copy of this module.

pub(crate) use std::sync::atomic::{AtomicPtr, AtomicUsize, fence};

/// A sequentially consistent fence that directly follows a `SeqCst` read-modify-write.
/// On x86 the locked instruction is already that fence.
#[inline]
pub fn fence_after_rmw() {
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
    if cfg!(target_arch = "x86_64") {
        compiler_fence(SeqCst);
    } else {
        fence(SeqCst);
    }
}

/// Waits a little, longer as `attempt` grows. Never called on the event path.
pub(crate) fn pause(attempt: u32) {
    if attempt < 64 {
        std::thread::yield_now();
    } else {
        crate::kernel::nap(std::time::Duration::from_micros(100));
    }
}
