//! The library's own threads. They block all signals, and, unlike those of `std`, can fail to
//! start without aborting the process.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

/// Not 0, and no other live thread has the same. Safe on the event path.
#[inline]
pub fn this_thread() -> usize {
    // SAFETY: no preconditions. It only reads the thread pointer.
    unsafe { libc::pthread_self() as usize }
}

/// A running thread. It must be joined, or else run until the process ends.
pub struct Thread(usize);

impl Thread {
    /// Starts a thread. `name` has at most 15 bytes.
    pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, body: F) -> io::Result<Self> {
        extern "C" fn run<F: FnOnce()>(start: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` handed this box to this thread alone.
            let (name, body) = *unsafe { Box::from_raw(start.cast::<(&CStr, F)>()) };
            // SAFETY: the name is a C string.
            unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
            drop(catch_unwind(AssertUnwindSafe(body)));
            ptr::null_mut()
        }
        let start = Box::into_raw(crate::os::heap::boxed((name, body))?);
        let (mut all, mut old, mut id) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each value is initialised by the call before the one that reads it. The thread
        // inherits the full mask, and owns `start` if and only if it was created.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            let mut errno =
                libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
            if errno == 0 {
                errno = libc::pthread_create(id.as_mut_ptr(), ptr::null(), run::<F>, start.cast());
                libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), ptr::null_mut());
            }
            if errno != 0 {
                drop(Box::from_raw(start));
                return Err(io::Error::from_raw_os_error(errno));
            }
            Ok(Self(id.assume_init() as usize))
        }
    }

    /// Whether the caller is this thread.
    pub fn is_current(&self) -> bool {
        this_thread() == self.0
    }

    /// Waits for the thread to end; the thread itself only detaches. Not for a forked child.
    pub fn join(self) {
        let id = self.0 as libc::pthread_t;
        // SAFETY: the thread has been neither joined nor detached, as this consumes it.
        unsafe {
            if self.is_current() {
                libc::pthread_detach(id);
            } else {
                libc::pthread_join(id, ptr::null_mut());
            }
        }
    }
}
