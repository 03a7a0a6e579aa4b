//! Lets a writer learn that every reader which could see an old pointer has left.
//! The reader's side is on the event path: it never waits.
//!
//! A reader bumps one of two counters, fences, and then loads pointers. A writer unlinks,
//! fences, and then looks at the counters. So either the reader sees the unlinking, or the
//! writer sees the reader. Once each counter has been seen at zero, at any two times, no earlier
//! reader remains. New readers are steered to the counter already seen, so that the other drains.

use crate::sync::{AtomicUsize, fence, fence_after_rmw, step, wait_until};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// The readers of some shared structure. All zeroes is the empty state.
#[derive(Default)]
pub struct Readers {
    side: AtomicUsize,
    counts: [AtomicUsize; 2],
}

/// One reader's presence.
pub struct Reading<'a>(&'a AtomicUsize);

/// A wait for the readers that were present when it began.
#[derive(Clone, Copy, Default)]
pub struct Grace {
    drained: [bool; 2],
}

impl Readers {
    /// Starts reading.
    #[inline]
    pub fn enter(&self) -> Reading<'_> {
        let count = &self.counts[self.side.load(Relaxed) & 1];
        count.fetch_add(1, SeqCst);
        // The count is visible before any pointer is loaded.
        step!("reader's fence", fence_after_rmw());
        Reading(count)
    }

    /// Whether every reader that was present at the first call with `grace` has left.
    pub fn poll(&self, grace: &mut Grace) -> bool {
        // The unlinking is visible before the counts are loaded.
        step!("writer's fence", fence(SeqCst));
        let idle = [0, 1].map(|side| self.counts[side].load(Acquire) == 0);
        for side in 0..2 {
            grace.drained[side] |= idle[side];
            if !grace.drained[side] && idle[1 - side] {
                self.side.store(1 - side, Relaxed);
            }
        }
        grace.drained == [true; 2]
    }

    /// Waits until every reader that is present now has left.
    pub fn wait(&self) {
        let mut grace = Grace::default();
        wait_until(|| self.poll(&mut grace));
    }

    /// Forgets the threads that a fork left behind.
    pub(crate) fn reset(&self) {
        self.counts.iter().for_each(|count| count.store(0, Relaxed));
    }
}

impl Drop for Reading<'_> {
    #[inline]
    fn drop(&mut self) {
        // Zero means that this thread forked from a signal handler, and the child was reset.
        if self.0.fetch_sub(1, Release) == 0 {
            self.0.fetch_add(1, Relaxed);
        }
    }
}
