//! Lets a writer learn that every reader which could see an old pointer has left.
//! The reader's side is on the event path: it never waits.
//!
//! A reader marks its presence on one of two sides, fences, and then loads pointers. A writer
//! unlinks, fences, and then looks at the sides. So either the reader sees the unlinking, or the
//! writer sees the reader. Once each side has been seen empty, at any two times, no earlier reader
//! remains. New readers are steered to the side already seen, so that the other drains.
//!
//! A reader either adds to its side's count, or writes a name of its own into one of the side's
//! places. A place is for a reader that a signal handler may abandon at any instruction: the name then
//! tells whether it had entered, which a count cannot. A writer that has waited long for a place
//! has it checked for such a reader.

use crate::sync::{AtomicUsize, READER_PLACES, fence, fence_after_rmw, step, wait_until};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// Added to the name in a place while a writer finds out whether that reader was abandoned.
const SUSPECT: usize = 1;
/// A wait asks for a rescue at every so many looks, which is about ten times a second.
const LOOKS_FOR_EACH_RESCUE: u32 = 1024;

/// Null, or the `fn()` that was given to [`Readers::rescue_with`].
static RESCUE: std::sync::atomic::AtomicPtr<()> = std::sync::atomic::AtomicPtr::new(null_mut());

/// The readers of some shared structure. All zeroes is the empty state.
#[derive(Default)]
pub struct Readers {
    side: AtomicUsize,
    sides: [Side; 2],
}

#[derive(Default)]
struct Side {
    count: AtomicUsize,
    /// Each is 0, or the name of a reader.
    places: [AtomicUsize; READER_PLACES],
}

impl Side {
    fn words(&self) -> impl Iterator<Item = &AtomicUsize> {
        self.places.iter().chain([&self.count])
    }
}

/// One reader's presence.
pub struct Reading<'a> {
    word: &'a AtomicUsize,
    is_named: bool,
}

/// A wait for the readers that were present when it began.
#[derive(Clone, Copy, Default)]
pub struct Grace {
    drained: [bool; 2],
    looks: u32,
}

impl Readers {
    /// Starts reading.
    #[inline]
    pub fn enter(&self) -> Reading<'_> {
        let count = &self.open_side().count;
        count.fetch_add(1, SeqCst);
        Reading::begin(count, false)
    }

    /// Starts reading in a place, if one is free. `name` is even and not zero, and no other reader
    /// has it.
    #[inline(always)]
    pub fn enter_as(&self, name: usize) -> Option<Reading<'_>> {
        let take = |place: &&AtomicUsize| place.compare_exchange(0, name, SeqCst, Relaxed).is_ok();
        self.open_side().places.iter().find(take).map(|place| Reading::begin(place, true))
    }

    /// Ends the reading of an abandoned reader, if it had begun and not ended.
    pub fn let_out(&self, name: usize) {
        for place in self.places() {
            _ = place.fetch_update(Release, Relaxed, |it| (it & !SUSPECT == name).then_some(0));
        }
    }

    /// Names the function that a long wait calls, which should call
    /// [`let_out_abandoned`](Self::let_out_abandoned).
    pub fn rescue_with(rescue: fn()) {
        RESCUE.store(rescue as *mut (), Relaxed);
    }

    /// Frees the places of the readers that are `abandoned`, and calls `make_up` before each. No two
    /// threads may be in here at once.
    pub fn let_out_abandoned(&self, abandoned: impl Fn(usize) -> bool, make_up: impl Fn()) {
        for place in self.places() {
            // A reader that leaves by itself wipes the mark, so the next one, which may have the
            // same name, is not let out in its place.
            let mark = |name| (name != 0).then_some(name | SUSPECT);
            if let Ok(name) = place.fetch_update(SeqCst, SeqCst, mark)
                && abandoned(name & !SUSPECT)
                && place.load(SeqCst) == name | SUSPECT
            {
                make_up();
                _ = place.compare_exchange(name | SUSPECT, 0, SeqCst, SeqCst);
            }
        }
    }

    fn places(&self) -> impl Iterator<Item = &AtomicUsize> {
        self.sides.iter().flat_map(|side| &side.places)
    }

    #[inline(always)]
    fn open_side(&self) -> &Side {
        &self.sides[self.side.load(Relaxed) & 1]
    }

    /// Whether every reader that was present at the first call with `grace` has left.
    pub fn poll(&self, grace: &mut Grace) -> bool {
        // The unlinking is visible before the sides are looked at.
        step!("writer's fence", fence(SeqCst));
        let idle = self.sides.each_ref().map(|side| side.words().all(|it| it.load(Acquire) == 0));
        for side in 0..2 {
            grace.drained[side] |= idle[side];
            if !grace.drained[side] && idle[1 - side] {
                self.side.store(1 - side, Relaxed);
            }
        }
        grace.looks = grace.looks.wrapping_add(1);
        if grace.looks.is_multiple_of(LOOKS_FOR_EACH_RESCUE) {
            // SAFETY: it is null, or such a function.
            let rescue = unsafe { transmute::<*mut (), Option<fn()>>(RESCUE.load(Relaxed)) };
            rescue.inspect(|rescue| rescue());
        }
        grace.drained == [true; 2]
    }

    /// Waits until every reader that is present now has left.
    pub fn wait(&self) {
        let mut grace = Grace::default();
        wait_until(|| self.poll(&mut grace));
    }

    /// Forgets the threads that a fork left behind.
    pub fn reset(&self) {
        self.sides.iter().flat_map(Side::words).for_each(|word| word.store(0, Relaxed));
    }
}

impl<'a> Reading<'a> {
    #[inline(always)]
    fn begin(word: &'a AtomicUsize, is_named: bool) -> Self {
        // The reader's presence is visible before any pointer is loaded.
        step!("reader's fence", fence_after_rmw());
        Self { word, is_named }
    }
}

impl Drop for Reading<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_named {
            self.word.store(0, Release);
        } else if self.word.fetch_sub(1, Release) == 0 {
            // This thread has forked from a signal handler, and the child's count was reset.
            self.word.fetch_add(1, Relaxed);
        }
    }
}
