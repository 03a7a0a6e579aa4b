//! Waking one sleeping thread. [`Bell::ring`] is on the event path: it never waits.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;

/// A futex for one sleeper. Ringing costs a system call only while it is asleep.
#[derive(Default)]
pub struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleeper. The work must have been published by a `SeqCst` write.
    #[inline]
    pub fn ring(&self) {
        if self.0.load(SeqCst) == ASLEEP && self.0.swap(AWAKE, Relaxed) == ASLEEP {
            self.futex(libc::FUTEX_WAKE, 1, None);
        }
    }

    /// Sleeps until rung or until `timeout`, unless there is work. May return early.
    pub fn sleep_unless(&self, has_work: impl FnOnce() -> bool, timeout: Option<Duration>) {
        self.0.store(ASLEEP, SeqCst);
        fence(SeqCst); // Either we see the work, or its publisher sees that we are asleep.
        if !has_work() {
            let timeout = timeout.map(crate::kernel::timespec);
            self.futex(libc::FUTEX_WAIT, ASLEEP, timeout.as_ref());
        }
        self.0.store(AWAKE, Relaxed);
    }

    fn futex(&self, operation: libc::c_int, value: u32, timeout: Option<&libc::timespec>) {
        let timeout = timeout.map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the word and the timeout outlive the call. `errno` is in libc's static
        // thread-local block, which needs no allocation.
        unsafe {
            let errno = libc::__errno_location();
            let saved = *errno;
            libc::syscall(
                libc::SYS_futex,
                self.0.as_ptr(),
                operation | libc::FUTEX_PRIVATE_FLAG,
                value,
                timeout,
            );
            *errno = saved;
        }
    }
}
