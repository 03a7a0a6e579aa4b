//! Room for a registrar's key, whose type the cache's inside does not know.
#![expect(unsafe_code, reason = "it stores a value without its type")]

use mrcache_process::heap;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

/// A key of up to two words, or a box of a larger one.
#[repr(transparent)]
pub(crate) struct KeyCell(UnsafeCell<MaybeUninit<[usize; 2]>>);

// SAFETY: the methods' callers keep writers apart from everyone else, and keys are `Send + Sync`.
unsafe impl Sync for KeyCell {}

impl Default for KeyCell {
    fn default() -> Self {
        Self(UnsafeCell::new(MaybeUninit::zeroed()))
    }
}

const fn is_inline<K>() -> bool {
    size_of::<K>() <= size_of::<KeyCell>() && align_of::<K>() <= align_of::<KeyCell>()
}

impl KeyCell {
    /// Stores what `make` returns. It is not called unless there is room for its key.
    ///
    /// # Safety
    /// The caller has the cell to itself.
    pub(crate) unsafe fn fill<K: Send + Sync, E: From<heap::NoMemory>>(
        &self,
        make: impl FnOnce() -> Result<K, E>,
    ) -> Result<(), E> {
        // SAFETY: the key, or else its box, fits the cell, which is the caller's alone.
        unsafe {
            if is_inline::<K>() {
                self.0.get().cast::<K>().write(make()?);
            } else {
                self.0.get().cast::<Box<K>>().write(Box::write(heap::room()?, make()?));
            }
        }
        Ok(())
    }

    /// # Safety
    /// The cell has a key of type `K`, and keeps it while the reference lives.
    #[inline]
    pub(crate) unsafe fn get<K>(&self) -> &K {
        let cell = self.0.get();
        // SAFETY: `fill` stored the key, or a box of it, by the same rule.
        unsafe { if is_inline::<K>() { &*cell.cast::<K>() } else { &*cell.cast::<Box<K>>() } }
    }

    /// # Safety
    /// The caller has the cell to itself. It has a key of type `K`, which nobody reads again.
    pub(crate) unsafe fn take<K>(&self) -> K {
        let cell = self.0.get();
        // SAFETY: `fill` stored the key, or a box of it, by the same rule.
        unsafe {
            if is_inline::<K>() { cell.cast::<K>().read() } else { *cell.cast::<Box<K>>().read() }
        }
    }
}
