//! What the allocator lends.

use crate::shard::Record;
use mrcache::{Handle, Registrar};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

/// Registered memory, which dereferences to its bytes and is freed when it is dropped.
///
/// It is one word, and may be sent to another thread and outlive its allocator. Keep it until the
/// device has finished with it. In a forked child its key is the parent's, and must not be used.
#[must_use = "the buffer is freed when this is dropped"]
pub struct Buffer<R: Registrar>(ManuallyDrop<Box<Record<R>>>);

impl<R: Registrar> Buffer<R> {
    #[inline]
    pub(crate) fn new(record: Box<Record<R>>) -> Self {
        Self(ManuallyDrop::new(record))
    }

    /// What the registrar returned for the buffer's chunk.
    #[inline]
    pub fn key(&self) -> &R::Key {
        self.handle().key()
    }

    /// The handle of the chunk, whose [range](Handle::range) is all that the key exposes.
    #[inline]
    pub fn handle(&self) -> &Handle<R> {
        &self.0.piece.chunk.handle
    }

    /// The address of the first byte. Unlike the slice, it may be taken while a device writes.
    #[inline]
    pub fn addr(&self) -> usize {
        self.0.piece.addr
    }

    /// The buffer as a word that is never zero, to carry in a work request's `wr_id`.
    #[inline]
    #[must_use = "losing the word leaks the buffer"]
    pub fn into_raw(self) -> u64 {
        // SAFETY: the buffer is never dropped, so this is the only use of its record.
        Box::into_raw(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }) as u64
    }

    /// Turns such a word back into its buffer.
    ///
    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw) on a `Buffer<R>`, and is turned back only once.
    #[inline]
    pub unsafe fn from_raw(raw: u64) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { Box::from_raw(raw as *mut Record<R>) })
    }
}

impl<R: Registrar> Deref for Buffer<R> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the record keeps the chunk mapped, and no other has these bytes. They started as
        // zeroes, so each has a value.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.addr()), self.0.len) }
    }
}

impl<R: Registrar> DerefMut for Buffer<R> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.addr());
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(start, self.0.len) }
    }
}

impl<R: Registrar> Drop for Buffer<R> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.0) }.free();
    }
}

impl<R: Registrar> fmt::Debug for Buffer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.0.len, self.addr())
    }
}
