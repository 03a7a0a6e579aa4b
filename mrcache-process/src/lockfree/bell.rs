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
/// The bits of the word that have one of the three. The others number the sleeps, so that a slow
/// ringer cannot take a later sleep for the one that it has ended.
const STATE: u32 = 3;

/// A futex for one sleeper. Ringing costs a system call only while it is asleep.
#[derive(Default)]
pub struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleeper. The work must have been published by a `SeqCst` write.
    #[inline]
    pub fn ring(&self) {
        if self.0.load(SeqCst) & STATE != AWAKE {
            self.wake();
        }
    }

    fn wake(&self) {
        if let Some(sleep) = self.begin_ringing() {
            self.futex(libc::FUTEX_WAKE, 1, None);
            self.end_ringing(sleep);
        }
    }

    /// Returns the number of the sleep that has to be ended, if there is one.
    fn begin_ringing(&self) -> Option<u32> {
        let mark = |word: u32| (word & STATE != AWAKE).then_some(word & !STATE | RINGING);
        self.0.fetch_update(SeqCst, SeqCst, mark).ok().map(|word| word & !STATE)
    }

    fn end_ringing(&self, sleep: u32) {
        _ = self.0.compare_exchange(sleep | RINGING, sleep | AWAKE, Relaxed, Relaxed);
    }

    /// Sleeps until rung or until `timeout`, unless there is work. May return early.
    pub fn sleep_unless(&self, has_work: impl FnOnce() -> bool, timeout: Option<Duration>) {
        let sleep = (self.0.load(Relaxed) | STATE).wrapping_add(1);
        self.0.store(sleep | ASLEEP, SeqCst);
        fence(SeqCst); // Either we see the work, or its publisher sees that we are asleep.
        if !has_work() {
            let timeout = timeout.map(timespec);
            if !self.futex(libc::FUTEX_WAIT, sleep | ASLEEP, timeout.as_ref()) {
                nap(Duration::from_millis(10)); // The sleeper polls instead.
            }
        }
        self.0.store(sleep | AWAKE, Relaxed);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_ringer_does_not_finish_for_an_abandoned_one() {
        let bell = Bell::default();
        let during_a_sleep = |body: &mut dyn FnMut()| {
            let has_work = || {
                body();
                true
            };
            bell.sleep_unless(has_work, None);
        };
        let mut slow = None;
        during_a_sleep(&mut || slow = bell.begin_ringing());
        during_a_sleep(&mut || {
            bell.begin_ringing().expect("this one is jumped out of");
            bell.end_ringing(slow.unwrap());
            let next = bell.begin_ringing().expect("the sleeper has yet to be woken");
            bell.end_ringing(next);
            assert_eq!(bell.begin_ringing(), None);
        });
    }
}
