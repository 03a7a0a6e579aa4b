//! A pointer for each thread. We do not use `thread_local!`, because in a loaded library
//! glibc allocates that on first use, and ends the process if it cannot.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

const NONE: libc::pthread_key_t = libc::pthread_key_t::MAX;

/// A pthread key that is made on first use, and never deleted.
pub(crate) struct ThreadKey {
    key: AtomicU32,
    at_exit: Option<unsafe extern "C" fn(*mut c_void)>,
}

impl ThreadKey {
    /// `at_exit` must not be this library's code, which may have been unloaded by then.
    pub(crate) const fn new(at_exit: Option<unsafe extern "C" fn(*mut c_void)>) -> Self {
        Self { key: AtomicU32::new(NONE), at_exit }
    }

    pub(crate) fn get(&self) -> *mut c_void {
        match self.key.load(Acquire) {
            NONE => null_mut(),
            // SAFETY: the key exists.
            key => unsafe { libc::pthread_getspecific(key) },
        }
    }

    /// Sets the calling thread's pointer, and returns whether that worked. glibc may have no key
    /// left, or no memory for the thread's first value.
    ///
    /// # Safety
    /// `value` is null, or fit for `at_exit`.
    pub(crate) unsafe fn set(&self, value: *mut c_void) -> bool {
        let mut fresh = NONE;
        // SAFETY: a key that loses the race was never used, and the other one exists.
        unsafe {
            if self.key.load(Acquire) == NONE
                && libc::pthread_key_create(&mut fresh, self.at_exit) == 0
                && self.key.compare_exchange(NONE, fresh, AcqRel, Acquire).is_err()
            {
                libc::pthread_key_delete(fresh);
            }
            let key = self.key.load(Acquire);
            key != NONE && libc::pthread_setspecific(key, value) == 0
        }
    }
}
