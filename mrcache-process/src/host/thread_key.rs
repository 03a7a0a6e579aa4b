//! A pointer for each thread. We do not use `thread_local!`, because in a loaded library glibc
//! allocates that on first use, takes the dynamic loader's lock for it, and ends the process if it fails.

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

const NONE: libc::pthread_key_t = libc::pthread_key_t::MAX;

/// A pthread key that is made on first use, and never deleted.
pub struct ThreadKey {
    key: AtomicU32,
    at_end: Option<unsafe extern "C" fn(*mut c_void)>,
}

impl ThreadKey {
    /// `at_end` is called at the end of each thread whose pointer is not null. If it is this
    /// library's code, the library must be [kept loaded](crate::keep_library_loaded).
    pub const fn new(at_end: Option<unsafe extern "C" fn(*mut c_void)>) -> Self {
        Self { key: AtomicU32::new(NONE), at_end }
    }

    /// Makes the key, unless that has been done. libc may have none left.
    pub fn create(&self) -> io::Result<()> {
        if self.key.load(Acquire) == NONE {
            let mut fresh = NONE;
            // SAFETY: `set` keeps the values fit for `at_end`. A key that loses the race was never used.
            unsafe {
                match libc::pthread_key_create(&mut fresh, self.at_end) {
                    0 if self.key.compare_exchange(NONE, fresh, AcqRel, Acquire).is_ok() => {}
                    0 => _ = libc::pthread_key_delete(fresh),
                    errno => return Err(io::Error::from_raw_os_error(errno)),
                }
            }
        }
        Ok(())
    }

    /// The calling thread's pointer, which is null at first.
    #[inline]
    pub fn get(&self) -> *mut c_void {
        match self.key.load(Acquire) {
            NONE => null_mut(),
            // SAFETY: the key exists.
            key => unsafe { libc::pthread_getspecific(key) },
        }
    }

    /// Sets the calling thread's pointer, and returns whether that worked. libc may have no key
    /// left, or no memory for the thread's first value.
    ///
    /// # Safety
    /// `value` is null, or fit for `at_end`.
    pub unsafe fn set(&self, value: *mut c_void) -> bool {
        // SAFETY: the key exists, and the caller vouches for the value.
        self.create().is_ok()
            && unsafe { libc::pthread_setspecific(self.key.load(Acquire), value) } == 0
    }
}
