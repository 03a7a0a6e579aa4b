//! A value that is read on the event path and replaced off it. Readers never wait; the writer
//! waits for them and frees the old value.

use crate::readers::Readers;
use crate::sync::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// Null, or a boxed value. Every call on one snapshot must pass the same `Readers`.
pub(crate) struct Snapshot<T>(AtomicPtr<T>);

impl<T: Send + Sync> Snapshot<T> {
    /// Wraps a null pointer.
    pub(crate) const fn new(null: AtomicPtr<T>) -> Self {
        Self(null)
    }

    /// Calls `read` on the current value, if there is one.
    #[inline(always)]
    pub(crate) fn read<R>(&self, readers: &Readers, read: impl FnOnce(&T) -> R) -> Option<R> {
        let _reading = readers.enter();
        // SAFETY: the pointer is null or a box, which `replace` frees only after we have left.
        unsafe { self.0.load(Acquire).as_ref() }.map(read)
    }

    /// Publishes `value`, and returns the old one once nobody is reading it.
    pub(crate) fn replace(&self, readers: &Readers, value: T) -> Option<Box<T>> {
        let old = self.0.swap(Box::into_raw(Box::new(value)), AcqRel);
        readers.wait();
        // SAFETY: it came from `Box::into_raw`, we unlinked it, and its readers have left.
        (!old.is_null()).then(|| unsafe { Box::from_raw(old) })
    }
}
