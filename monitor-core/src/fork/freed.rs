//! A [`Published`] value that is freed when it is replaced.

use super::per_process::PerProcess;
use super::published::{Published, outwait_forks};
use crate::lockfree::readers::Readers;
use crate::os::heap::NoMemory;
use std::sync::atomic::{Ordering::SeqCst, fence};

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

    /// Publishes `new`, or empties the place. It waits until no thread reads any earlier value, so
    /// a reader must not call it. It allocates nothing.
    pub fn replace_and_free(&self, new: Option<Box<T>>) {
        let old = self.swap(new);
        // Either we see the counts that a first reader has made, or that reader, whose `enter` also
        // fences, sees the new value.
        fence(SeqCst);
        self.old().0.peek().inspect(|readers| readers.wait());
        if !old.is_null() {
            outwait_forks();
            // SAFETY: we took the box out, and its readers have left.
            drop(unsafe { Box::from_raw(old) });
        }
    }
}
