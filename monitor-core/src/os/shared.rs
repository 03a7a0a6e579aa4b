//! `Arc`, which has no stable constructor that can fail.

use crate::os::heap::{self, NoMemory};
use std::borrow::Borrow;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

/// The value comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Counted<T> {
    value: T,
    /// Too wide to overflow.
    owners: AtomicU64,
}

/// A value that is dropped with its last owner.
pub struct Shared<T>(NonNull<Counted<T>>, PhantomData<T>);

// SAFETY: any owner may read the value, and any may be the one to drop it.
unsafe impl<T: Send + Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// `Arc::new`.
    pub fn new(value: T) -> Result<Self, NoMemory> {
        let counted = heap::boxed(Counted { value, owners: AtomicU64::new(1) })?;
        Ok(Self(Box::leak(counted).into(), PhantomData))
    }

    /// `Arc::ptr_eq`.
    pub fn ptr_eq(one: &Self, other: &Self) -> bool {
        one.0 == other.0
    }

    /// `Arc::into_raw`.
    pub fn into_raw(this: Self) -> *const T {
        ManuallyDrop::new(this).0.as_ptr().cast()
    }

    /// `Arc::from_raw`.
    ///
    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw), and the owner that it stands for is dropped
    /// only once.
    pub unsafe fn from_raw(raw: *const T) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(raw.cast_mut().cast()) }, PhantomData)
    }

    fn counted(&self) -> &Counted<T> {
        // SAFETY: the box lives while it has an owner.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        self.counted().owners.fetch_add(1, Relaxed);
        Self(self.0, PhantomData)
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.counted().value
    }
}

impl<T> Borrow<T> for Shared<T> {
    fn borrow(&self) -> &T {
        self
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: only the count is borrowed, as another owner may free the box straight after.
        // The last owner sees all that the others did, and has the box to itself.
        unsafe {
            if (*self.0.as_ptr()).owners.fetch_sub(1, AcqRel) == 1 {
                drop(Box::from_raw(self.0.as_ptr()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;

    #[test]
    fn the_value_goes_with_its_last_owner() {
        let witness = Arc::new(7);
        let first = Shared::new(Arc::clone(&witness)).unwrap();
        let raw = Shared::into_raw(first.clone());
        std::thread::spawn(move || assert_eq!(**first, 7)).join().unwrap();
        assert_eq!(Arc::strong_count(&witness), 2);
        // SAFETY: it came from `into_raw`.
        drop(unsafe { Shared::from_raw(raw) });
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
