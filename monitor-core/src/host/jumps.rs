//! Signal handlers that never return. On the event path: nothing here allocates, locks or waits.
//!
//! An interpreter's handler for an interrupt may `longjmp` out of whatever the thread is doing.
//! glibc keeps a list of cleanup buffers in each thread's descriptor, for its own locks, and its
//! `longjmp` runs those whose frames it abandons. musl's does not, so there a jump goes unnoticed.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

/// Runs `body`, and has `cleanup` run if a `longjmp` abandons it. Both are given a number that is
/// not zero, and that no other call in progress has. `cleanup` may run twice, if a second jump
/// interrupts the first.
#[inline(always)]
pub(crate) fn unless_jumped_out<T>(
    cleanup: extern "C" fn(usize),
    body: impl FnOnce(usize) -> T,
) -> T {
    /// The size of `struct _pthread_cleanup_buffer` in `<pthread.h>`.
    type Buffer = [usize; 4];
    unsafe extern "C" {
        fn _pthread_cleanup_push(buffer: *mut Buffer, run: extern "C" fn(usize), argument: usize);
        fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
    }
    struct Pushed(*mut Buffer);
    impl Drop for Pushed {
        #[inline(always)]
        fn drop(&mut self) {
            // SAFETY: the buffer is the thread's latest, as every later one is off the list again.
            unsafe { _pthread_cleanup_pop(self.0, 0) };
        }
    }
    let mut buffer = MaybeUninit::<Buffer>::uninit();
    let buffer = buffer.as_mut_ptr();
    let _pushed = cfg!(target_env = "gnu").then(|| {
        // SAFETY: the buffer stays in place until it is taken off the list.
        unsafe { _pthread_cleanup_push(buffer, cleanup, buffer.addr()) };
        Pushed(buffer)
    });
    body(buffer.addr())
}

/// Runs `body` with every signal blocked. If the process may not block them, `body` is given the `errno`.
pub(crate) fn without_signals<T>(body: impl FnOnce(Result<(), c_int>) -> T) -> T {
    let (mut all, mut old) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled in by the call before the one that reads it. None changes `errno`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        let status = libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
        let result = body(if status == 0 { Ok(()) } else { Err(status) });
        if status == 0 {
            libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), null_mut());
        }
        result
    }
}
