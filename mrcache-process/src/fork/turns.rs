//! A lock that a fork cannot leave held.

use super::generation::generation;
use crate::sync::wait_until;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A lock for rare work, whose waiters poll. While it is held, its word is the generation of the
/// holder's process. A forked child has another generation, and so finds the lock free.
#[derive(Default)]
pub struct Turns(AtomicU64);

impl Turns {
    /// Makes a lock that nobody holds.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Runs `body` while no other thread of this process does.
    pub fn take<T>(&self, body: impl FnOnce() -> T) -> T {
        struct Turn<'a>(&'a AtomicU64);
        impl Drop for Turn<'_> {
            fn drop(&mut self) {
                self.0.store(0, Release);
            }
        }
        let ours = generation();
        wait_until(|| self.0.swap(ours, Acquire) != ours);
        let _turn = Turn(&self.0);
        body()
    }
}
