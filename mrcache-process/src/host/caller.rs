//! The thread on which the library has been called.

/// The address of the calling thread's descriptor, as `pthread_self` gives it. It is not 0, and no
/// other live thread has the same. Safe on the event path.
#[inline]
pub fn this_thread() -> usize {
    // SAFETY: each only reads the thread pointer. On x86-64, glibc and musl put the descriptor there.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                let thread: usize;
                std::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, readonly, preserves_flags));
                thread
            }
            _ => libc::pthread_self() as usize,
        }
    }
}
