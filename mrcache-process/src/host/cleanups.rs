//! glibc's list of cleanup buffers, which its `longjmp` runs for the frames that it abandons.
//!
//! The head of the list is a word in each thread's descriptor. glibc exports functions that push and
//! pop a buffer, but an indirect call is slow just after a system call, and each event would make
//! two. So we use them once, to see which word they change, and from then on write it ourselves.
//! If it is not found, as with musl, nothing is pushed. Pushing is on the event path.

use crate::os::caller::this_thread;
use std::ffi::c_int;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};

/// The head's offset from the thread pointer, which may wrap, or 0 if that is not known.
static HEAD: AtomicUsize = AtomicUsize::new(0);

/// The `struct _pthread_cleanup_buffer` of `<pthread.h>`.
#[repr(C)]
pub(super) struct Buffer {
    run: extern "C" fn(usize),
    argument: usize,
    cancel_type: c_int,
    older: *mut Buffer,
}

impl Buffer {
    #[inline(always)]
    pub(super) fn new(run: extern "C" fn(usize), argument: usize) -> Self {
        Self { run, argument, cancel_type: 0, older: null_mut() }
    }
}

/// Finds the head of the list, unless that has been done.
#[cfg(target_env = "gnu")]
pub fn find_cleanup_list() {
    /// Every version's descriptor is larger than this, and has the head within it.
    const SEARCHED: usize = 1024;
    unsafe extern "C" {
        fn _pthread_cleanup_push(buffer: *mut Buffer, run: extern "C" fn(usize), argument: usize);
        fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
    }
    extern "C" fn nothing(_: usize) {}
    if HEAD.load(Relaxed) != 0 {
        return;
    }
    let mut buffer = Buffer::new(nothing, 0);
    let buffer = &raw mut buffer;
    // SAFETY: only this thread's own descriptor is read, and the buffer is popped before it goes.
    unsafe {
        _pthread_cleanup_push(buffer, nothing, 0);
        let descriptor = (libc::pthread_self() as usize).wrapping_sub(this_thread());
        let mut offsets =
            (0..SEARCHED).step_by(size_of::<usize>()).map(|it| it.wrapping_add(descriptor));
        let found = offsets.find(|offset| word_at(*offset).read_volatile() == buffer);
        _pthread_cleanup_pop(buffer, 0);
        let is_head = |offset: &usize| word_at(*offset).read_volatile() == (*buffer).older;
        found.filter(is_head).inspect(|offset| HEAD.store(*offset, Relaxed));
    }
}

/// Only glibc has such a list.
#[cfg(not(target_env = "gnu"))]
pub fn find_cleanup_list() {}

#[inline(always)]
fn word_at(offset: usize) -> *mut *mut Buffer {
    with_exposed_provenance_mut(this_thread().wrapping_add(offset))
}

/// A buffer that is on the calling thread's list, until this is dropped.
pub(super) struct Pushed {
    head: *mut *mut Buffer,
    older: *mut Buffer,
}

impl Pushed {
    /// # Safety
    /// The buffer stays in place while the result lives, and later ones are popped before it.
    #[inline(always)]
    pub(super) unsafe fn new(buffer: *mut Buffer) -> Option<Self> {
        let head = Some(HEAD.load(Relaxed)).filter(|offset| *offset != 0).map(word_at)?;
        // SAFETY: only this thread uses its head. A signal handler finds the buffer complete.
        unsafe {
            let older = head.read_volatile();
            (*buffer).older = older;
            compiler_fence(SeqCst);
            head.write_volatile(buffer);
            compiler_fence(SeqCst);
            Some(Self { head, older })
        }
    }
}

impl Drop for Pushed {
    #[inline(always)]
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        // SAFETY: the promise made to `new`.
        unsafe { self.head.write_volatile(self.older) };
        compiler_fence(SeqCst);
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn the_list_is_found_in_this_glibc() {
        find_cleanup_list();
        assert_ne!(HEAD.load(Relaxed), 0);
    }
}
