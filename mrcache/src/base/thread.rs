//! Telling threads apart, and hearing when one ends or forks. Nothing here is a `thread_local!`,
//! because in a shared library that goes through the dynamic loader, which may allocate and lock.
#![expect(unsafe_code, reason = "it reads a register and calls libpthread")]

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::{io, ptr};

/// A number that is not 0, and that no other live thread has.
#[inline]
pub(crate) fn thread_pointer() -> usize {
    let pointer: usize;
    // SAFETY: each only reads what the platform's ABI sets up for every thread.
    unsafe {
        std::cfg_select! {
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

/// Calls a function at the end of each thread that asks for it. Its pthread key is never deleted.
pub(crate) struct ThreadEnd {
    key: AtomicU64,
    handler: extern "C" fn(*mut c_void),
}

impl ThreadEnd {
    const NO_KEY: u64 = u64::MAX;

    pub(crate) const fn new(handler: extern "C" fn(*mut c_void)) -> Self {
        Self { key: AtomicU64::new(Self::NO_KEY), handler }
    }

    /// Creates the key, unless that has been done. The library must be kept loaded from then on.
    pub(crate) fn prepare(&self) -> io::Result<()> {
        if self.key.load(Acquire) == Self::NO_KEY {
            let mut key: libc::pthread_key_t = 0;
            // SAFETY: the handler is a safe function, and a key that loses the race was never used.
            unsafe {
                outcome(libc::pthread_key_create(&mut key, Some(self.handler)))?;
                if self.key.compare_exchange(Self::NO_KEY, key.into(), AcqRel, Acquire).is_err() {
                    libc::pthread_key_delete(key);
                }
            }
        }
        Ok(())
    }

    /// Asks for the call at the end of this thread, and returns whether it will come.
    pub(crate) fn arm(&self) -> bool {
        // SAFETY: the key exists, and its value is never used as a pointer.
        let set = |key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) == 0 };
        self.key.load(Acquire).try_into().is_ok_and(set)
    }
}

/// Has libc's `fork` call one function before it forks, and the other in the parent afterwards.
pub(crate) fn around_forks(before: extern "C" fn(), after: extern "C" fn()) -> io::Result<()> {
    // SAFETY: both are safe functions. glibc forgets them if their library is unloaded.
    outcome(unsafe { libc::pthread_atfork(Some(before), Some(after), None) })
}

fn outcome(errno: libc::c_int) -> io::Result<()> {
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
}
