//! A [`Published`] value that is freed when it is replaced.

use super::per_process::PerProcess;
use super::published::{Published, outwait_forks};
use crate::lockfree::readers::{Grace, Readers};
use crate::os::heap::NoMemory;
use crate::sync::wait_at_most;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

/// Says that a [`Published`] value is dropped once it has been replaced and its readers have left.
/// A forked child counts its readers afresh, because those of its parent will never leave.
pub struct Freed(PerProcess<Readers>);

impl<T> Published<T, Freed> {
    /// A place with nothing in it.
    pub const fn freeing() -> Self {
        Self::with(Freed(PerProcess::new()))
    }

    /// Shows `reader` the current value. The first call in a process allocates.
    pub fn read<R>(&self, reader: impl FnOnce(Option<&T>) -> R) -> Result<R, NoMemory> {
        let _reading = self.old().0.get()?.enter();
        // SAFETY: null, or a box that is not freed until we have left.
        Ok(reader(unsafe { self.load().as_ref() }))
    }

    /// Publishes `new`, or empties the place, and waits until no thread reads any earlier value. If
    /// that takes longer than `patience`, it leaks the old value and returns `false`. It allocates
    /// nothing.
    #[must_use]
    pub fn replace_and_free(&self, new: Option<Box<T>>, patience: Duration) -> bool {
        let old = self.swap(new);
        // Either we see the counts that a first reader has made, or that reader, whose `enter` also
        // fences, sees the new value.
        fence(SeqCst);
        let (readers, mut grace) = (self.old().0.peek(), Grace::default());
        let have_left = wait_at_most(patience, || readers.is_none_or(|it| it.poll(&mut grace)));
        if have_left && !old.is_null() {
            outwait_forks();
            // SAFETY: we took the box out, and its readers have left.
            drop(unsafe { Box::from_raw(old) });
        }
        have_left
    }
}
