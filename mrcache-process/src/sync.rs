//! Locking, waiting, and the atomics of the lock-free protocols, of which the model checker has its own.

pub use crate::__step as step;
use crate::os::kernel::nap;
pub use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How many readers can have a place on each side of a `Readers`, which then fills two cache lines.
pub const READER_PLACES: usize = 6;

/// `std`'s cell, with the methods through which the model checker sees each access.
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    /// A cell that holds `value`.
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    /// Lets `read` read the value.
    #[inline]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    /// Lets `write` change the value.
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Names a step that a protocol's argument rests on, and expands to just its code. The model
/// checker switches each step off in turn, puts what follows `else` (or nothing) in its place, and
/// expects the model to fail.
#[doc(hidden)]
#[macro_export]
macro_rules! __step {
    ($name:literal, $code:expr $(, else $off:expr)? $(,)?) => {
        $code
    };
}

/// A sequentially consistent fence, where each earlier store that matters is, or is followed by, a
/// `SeqCst` read-modify-write. On x86 a locked instruction drains stores, and loads keep their order.
#[inline]
pub fn fence_after_rmw() {
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
    if cfg!(target_arch = "x86_64") {
        compiler_fence(SeqCst);
    } else {
        fence(SeqCst);
    }
}

/// Takes a lock, also if a thread has panicked under it. It is for state that a panic cannot leave
/// half changed.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Asks whether it is `done`: at once, after each of some `yields`, and after each of some `naps`
/// that last `pause`. Returns whether it was. Not for the event path.
#[inline]
pub fn wait_counted(
    yields: u64,
    naps: u64,
    pause: Duration,
    mut done: impl FnMut() -> bool,
) -> bool {
    let rest = |attempt| if attempt < yields { std::thread::yield_now() } else { nap(pause) };
    done() || (0..yields.saturating_add(naps)).map(rest).any(|()| done())
}

/// Asks until it is `done`: at first without a break, then every 0.1 ms. Not for the event path.
#[inline]
pub fn wait_until(done: impl FnMut() -> bool) {
    wait_counted(64, u64::MAX, Duration::from_micros(100), done);
}

/// As [`wait_until`], for no longer than `time`. Returns whether it was `done`.
pub fn wait_at_most(time: Duration, mut done: impl FnMut() -> bool) -> bool {
    let (mut start, mut is_done) = (None, false);
    wait_until(|| {
        is_done = done();
        is_done || start.get_or_insert_with(Instant::now).elapsed() >= time
    });
    is_done
}
