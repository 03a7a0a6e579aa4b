//! Keeping a forked child away from what it has inherited.

use crate::{Error, ErrorKind};
use mrcache_process::{generation, is_generation};
use std::mem::ManuallyDrop;

/// A value that only the process which made it can reach, or will drop.
///
/// In a child another thread may have left it half changed, and its queue pairs are the parent's.
/// After `ibv_fork_init` the child has no registered page either, and reuses their addresses.
pub(crate) struct Unforked<T> {
    value: ManuallyDrop<T>,
    generation: u64,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: generation() }
    }

    pub fn get(&self) -> Result<&T, Error> {
        let message = "it belongs to the process that this one was forked from, and a child is no \
                       rank; all that it may do is drop it";
        let is_ours = is_generation(self.generation);
        is_ours.then_some(&*self.value).ok_or_else(|| Error::new(ErrorKind::Forked, message))
    }

    pub fn into_inner(self) -> Result<T, Error> {
        self.get()?;
        // SAFETY: `self` is not dropped, so the value is not used again.
        Ok(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).value) })
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if is_generation(self.generation) {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
