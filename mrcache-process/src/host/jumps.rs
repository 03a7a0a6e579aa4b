//! Signal handlers that never return. On the event path: nothing here allocates, locks or waits.
//!
//! An interpreter's handler for an interrupt may jump out of whatever the thread is doing. glibc
//! keeps a list of cleanup buffers in each thread's descriptor, for its own locks, and its `longjmp`
//! runs those whose frames it abandons. That tells us of most jumps at once.
//!
//! It does not cover musl, `setcontext`, or a handler whose alternate stack is a local variable of
//! the same thread. So each call also leaves a mark on its stack, and a thread that has waited long
//! for the call to end can look whether that mark is still there.

use super::cleanups::{Buffer, Pushed};
use crate::os::caller::this_thread;
use crate::os::kernel::{holds_word, read_words};
use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Release};

/// What a call of [`unless_jumped_out`] keeps on its stack. Its address is the call's name.
struct Frame {
    buffer: Buffer,
    /// The complement of the frame's address while the call is in progress.
    mark: AtomicUsize,
    /// The calling thread, and its complement. Later calls may overwrite these and spare the mark.
    thread: [usize; 2],
}

/// A frame that is marked, and on glibc's list.
struct Entered<'a> {
    mark: &'a AtomicUsize,
    _pushed: Option<Pushed>,
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mark.store(0, Release);
    }
}

/// Runs `body`, and has `cleanup` run if glibc's `longjmp` abandons it. Both are given the call's
/// name: an even number that is not zero, and that no other call in progress has. `cleanup` may run
/// more than once.
#[inline(always)]
pub fn unless_jumped_out<T>(cleanup: extern "C" fn(usize), body: impl FnOnce(usize) -> T) -> T {
    let mut frame = MaybeUninit::<Frame>::uninit();
    let frame = frame.as_mut_ptr();
    let name = frame.expose_provenance();
    // SAFETY: the frame is written first, and stays in place until it is off the list.
    let _entered = unsafe {
        let (buffer, mark) = (Buffer::new(cleanup, name), AtomicUsize::new(!name));
        frame.write(Frame { buffer, mark, thread: [this_thread(), !this_thread()] });
        Entered { mark: &(*frame).mark, _pushed: Pushed::new(&raw mut (*frame).buffer) }
    };
    body(name)
}

/// Whether the call of [`unless_jumped_out`] with this name is surely no longer in progress: its
/// stack has been reused or unmapped, or its thread is the one that asks. Not for a signal handler.
pub fn is_over(name: usize) -> bool {
    let thread = name + offset_of!(Frame, thread);
    holds_word(name + offset_of!(Frame, mark), !name) == Some(false)
        || holds_word(thread, this_thread()) == Some(true)
        || read_words(thread).is_some_and(|[thread, complement]| complement != !thread)
}

/// Runs `body` with every signal blocked. If the process may not block them, `body` is given the `errno`.
pub fn without_signals<T>(body: impl FnOnce(Result<(), c_int>) -> T) -> T {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_over_once_any_word_of_its_mark_is_overwritten() {
        extern "C" fn nothing(_: usize) {}
        let is_over_to_another = |name| std::thread::spawn(move || is_over(name)).join().unwrap();
        let thread = offset_of!(Frame, thread);
        for offset in [offset_of!(Frame, mark), thread, thread + size_of::<usize>()] {
            unless_jumped_out(nothing, |name| {
                assert!(is_over(name) && !is_over_to_another(name));
                // SAFETY: the word is in the frame, which is there until this returns.
                unsafe { ((name + offset) as *mut usize).write_volatile(1) };
                assert!(is_over_to_another(name), "at {offset}");
            });
        }
    }
}
