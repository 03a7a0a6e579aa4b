//! The thread on which the library has been called.

/// The calling thread's pointer: an even number that is not 0, and that no other live thread has.
/// Safe on the event path.
#[inline]
pub fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: each only reads what the platform's ABI sets up for every thread.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
            }
            target_arch = "aarch64" => {
                std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
            }
            _ => { pointer = libc::pthread_self() as usize; }
        }
    }
    pointer
}
