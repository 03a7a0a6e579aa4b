//! A cheap clock, and waits that end.
#![expect(unsafe_code, reason = "`std` has no coarse clock")]

use mrcache_process::wait_at_most;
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
#[inline(always)]
pub(crate) fn timed<T>(is_exact: bool, call: impl FnOnce() -> T) -> (T, Duration) {
    let (exact, coarse) = (is_exact.then(Instant::now), now());
    let result = call();
    (result, exact.map_or_else(|| now().saturating_sub(coarse), |start| start.elapsed()))
}

/// As [`wait_at_most`], for several waits that share one deadline by [`now`].
pub(crate) fn wait_by(deadline: Duration, is_done: impl FnMut() -> bool) -> bool {
    wait_at_most(deadline.saturating_sub(now()), is_done)
}
