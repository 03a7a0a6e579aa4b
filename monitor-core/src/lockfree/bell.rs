//! Waking one sleeping thread. [`Bell::ring`] is on the event path: it never waits.

use crate::os::kernel::{keeping_errno, nap, timespec};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;
/// A ringer is about to wake the sleeper. A signal handler may jump out of that ringer, so the
/// next one does not count on it.
const RINGING: u32 = 2;

/// A futex for one sleeper. Ringing costs a system call only while it is asleep.
#[derive(Default)]
pub struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleeper. The work must have been published by a `SeqCst` write.
    #[inline]
    pub fn ring(&self) {
        if self.0.load(SeqCst) != AWAKE {
            self.wake();
        }
    }

    fn wake(&self) {
        if self.0.compare_exchange(ASLEEP, RINGING, SeqCst, SeqCst) != Err(AWAKE) {
            self.futex(libc::FUTEX_WAKE, 1, None);
            _ = self.0.compare_exchange(RINGING, AWAKE, Relaxed, Relaxed);
        }
    }

    /// Sleeps until rung or until `timeout`, unless there is work. May return early.
    pub fn sleep_unless(&self, has_work: impl FnOnce() -> bool, timeout: Option<Duration>) {
        self.0.store(ASLEEP, SeqCst);
        fence(SeqCst); // Either we see the work, or its publisher sees that we are asleep.
        if !has_work() {
            let timeout = timeout.map(timespec);
            if !self.futex(libc::FUTEX_WAIT, ASLEEP, timeout.as_ref()) {
                nap(Duration::from_millis(10)); // The sleeper polls instead.
            }
        }
        self.0.store(AWAKE, Relaxed);
    }

    /// Returns `false` if the call is denied.
    fn futex(&self, operation: libc::c_int, value: u32, timeout: Option<&libc::timespec>) -> bool {
        let timeout = timeout.map_or(std::ptr::null(), std::ptr::from_ref);
        let (word, operation) = (self.0.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG);
        keeping_errno(|| {
            // SAFETY: the word and the timeout outlive the call.
            let status = unsafe { libc::syscall(libc::SYS_futex, word, operation, value, timeout) };
            let errno = io::Error::last_os_error().raw_os_error();
            status >= 0 || matches!(errno, Some(libc::EAGAIN | libc::EINTR | libc::ETIMEDOUT))
        })
    }
}
