//! A small number for each live thread, which the next thread reuses.
//!
//! It is kept under a pthread key. `thread_local!` would go through the dynamic loader, which
//! may allocate and lock.

use crate::sync::THREADS;
use std::ffi::c_void;
use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Index 0 stands for a thread that has none.
static TAKEN: [AtomicBool; THREADS] = [const { AtomicBool::new(false) }; THREADS];

#[derive(Clone, Copy)]
pub(crate) struct ThreadIndex(libc::pthread_key_t);

impl ThreadIndex {
    /// The process's one key, which is never deleted.
    pub(crate) fn key() -> io::Result<Self> {
        const NONE: u64 = u64::MAX;
        static KEY: AtomicU64 = AtomicU64::new(NONE);
        extern "C" fn give_back(index: *mut c_void) {
            TAKEN[index as usize % THREADS].store(false, Release);
        }
        if KEY.load(Acquire) == NONE {
            let mut key: libc::pthread_key_t = 0;
            // SAFETY: the destructor stays loaded, and a key that loses the race was never used.
            unsafe {
                match libc::pthread_key_create(&mut key, Some(give_back)) {
                    0 => {}
                    errno => return Err(io::Error::from_raw_os_error(errno)),
                }
                if KEY.compare_exchange(NONE, key.into(), AcqRel, Acquire).is_err() {
                    libc::pthread_key_delete(key);
                }
            }
        }
        Ok(Self(KEY.load(Acquire) as libc::pthread_key_t))
    }

    /// This thread's index, or 0.
    #[inline]
    pub(crate) fn get(self) -> usize {
        // SAFETY: the key exists.
        unsafe { libc::pthread_getspecific(self.0) as usize }
    }

    /// This thread's index, which it is given if it has none and one is left.
    pub(crate) fn assign(self) -> Option<usize> {
        if self.get() == 0 {
            let index = (1..THREADS)
                .find(|&index| !TAKEN[index].load(Relaxed) && !TAKEN[index].swap(true, Acquire))?;
            // SAFETY: the key exists, and its value is never used as a pointer.
            if unsafe { libc::pthread_setspecific(self.0, index as *const c_void) } != 0 {
                TAKEN[index].store(false, Release);
                return None;
            }
        }
        Some(self.get())
    }
}
