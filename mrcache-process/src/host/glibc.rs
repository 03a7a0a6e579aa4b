//! What the library's threads must know of glibc: its count of threads, and what it keeps on their stacks.
//!
//! POSIX ends a process with its last thread, and glibc does so by calling `exit` on the thread
//! that takes this count to zero. Our threads serve the program's and never end by themselves, so
//! they are not counted while they run. The program's last thread then ends the process, and runs
//! its exit handlers, just as it would without the library.
//!
//! A shared glibc exports the count from version 2.34 on, for debuggers. Other C libraries have no
//! way to do this, and there our threads keep the process alive.

use super::library::Library;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

static COUNT: AtomicPtr<AtomicU32> = AtomicPtr::new(null_mut());
static STACK_OVERHEAD: AtomicUsize = AtomicUsize::new(0);

/// Asks glibc about its threads. It takes the dynamic loader's lock.
pub(super) fn learn_about_threads() {
    if let Some(count) = Library::GLOBAL.address(c"__nptl_nthreads") {
        COUNT.store(count.as_ptr().cast(), Relaxed);
    }
    type MinimumStack = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: that is the function's type. Default attributes own nothing that must be freed.
    unsafe {
        if let Some(minimum) = Library::GLOBAL.optional::<MinimumStack>(c"__pthread_get_minstack") {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            STACK_OVERHEAD.store(minimum(attributes.as_ptr()), Relaxed);
        }
    }
}

/// What glibc takes from each stack for the program's thread-local variables, which can be large.
pub(super) fn stack_overhead() -> usize {
    STACK_OVERHEAD.load(Relaxed)
}

/// Keeps one of our threads out of glibc's count. It does nothing if the count was not found.
#[derive(Clone, Copy)]
pub(super) struct Absence(Option<&'static AtomicU32>);

impl Absence {
    pub(super) fn new() -> Self {
        // SAFETY: null, or an `unsigned int` of libc's, which it only changes atomically.
        Self(unsafe { COUNT.load(Relaxed).as_ref() })
    }

    /// Takes out a thread that the caller has just created.
    pub(super) fn begin(self) {
        self.0.inspect(|count| _ = count.fetch_sub(1, SeqCst));
    }

    /// Puts the calling thread back, for glibc to take out as it ends. If the count is zero the
    /// process is exiting already, and this thread must not take it there a second time.
    pub(super) fn end(self) {
        let back = |count: u32| Some(count.max(1) + 1);
        self.0.inspect(|count| _ = count.fetch_update(SeqCst, SeqCst, back));
    }
}
