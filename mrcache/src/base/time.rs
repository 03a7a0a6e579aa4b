//! A cheap clock, and waits that end.
#![expect(unsafe_code, reason = "`std` has no coarse clock")]

use mrcache_process::nap;
use std::time::{Duration, Instant};

/// The time since some fixed moment. It moves only at the kernel's tick, every few milliseconds,
/// and in return costs a fraction of an exact reading.
#[inline]
pub(crate) fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only the structure.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Runs `call`, and says how long it took. An inexact time is right only on average.
#[inline]
pub(crate) fn timed<T>(is_exact: bool, call: impl FnOnce() -> T) -> (T, Duration) {
    let (exact, coarse) = (is_exact.then(Instant::now), now());
    let result = call();
    (result, exact.map_or_else(|| now().saturating_sub(coarse), |start| start.elapsed()))
}

/// Asks until it `is_done` or [`now`] has reached the deadline, and returns whether it is done.
/// The first questions follow each other quickly, and later ones a millisecond apart.
pub(crate) fn wait_until(deadline: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let mut rounds = 0_u64;
    while !is_done() {
        if now() >= deadline {
            return false;
        }
        match rounds {
            ..16 => std::thread::yield_now(),
            _ => nap(Duration::from_micros(rounds.min(1000))),
        }
        rounds += 1;
    }
    true
}
