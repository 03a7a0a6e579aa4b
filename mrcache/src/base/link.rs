//! An `Option<&'static T>` that threads share. Used on the event path: nothing here allocates,
//! locks, waits or panics.
#![expect(unsafe_code, reason = "it turns an `AtomicPtr` back into a reference")]

use crate::base::sync::AtomicPtr;
use std::ptr;
use std::sync::atomic::Ordering;

/// Null, or a reference to something that lives for ever. All zeroes is the empty link.
pub(crate) struct Link<T: 'static>(AtomicPtr<T>);

impl<T> Default for Link<T> {
    fn default() -> Self {
        Self(AtomicPtr::default())
    }
}

impl<T: Sync> Link<T> {
    #[inline]
    pub(crate) fn load(&self, order: Ordering) -> Option<&'static T> {
        follow(self.0.load(order))
    }

    #[inline]
    pub(crate) fn store(&self, item: Option<&'static T>, order: Ordering) {
        self.0.store(address(item), order);
    }

    pub(crate) fn take(&self, order: Ordering) -> Option<&'static T> {
        follow(self.0.swap(ptr::null_mut(), order))
    }

    /// Makes `item` the top of the stack that starts here. `below` is the item's own link.
    pub(crate) fn push(&self, item: &'static T, below: &Self) {
        _ = self.0.fetch_update(Ordering::SeqCst, Ordering::Acquire, |top| {
            below.0.store(top, Ordering::Relaxed);
            Some(address(Some(item)))
        });
    }
}

#[inline]
fn address<T>(item: Option<&'static T>) -> *mut T {
    item.map_or(ptr::null_mut(), |item| ptr::from_ref(item).cast_mut())
}

#[inline]
fn follow<T>(pointer: *mut T) -> Option<&'static T> {
    // SAFETY: a link holds only what `address` has made.
    unsafe { pointer.as_ref() }
}

/// A link that is never empty.
pub(crate) struct NonEmptyLink<T: 'static>(Link<T>);

impl<T: Sync> NonEmptyLink<T> {
    pub(crate) fn new(item: &'static T) -> Self {
        Self(Link(AtomicPtr::new(address(Some(item)))))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> &'static T {
        // SAFETY: only `new` and `set` write the link, and each writes an item.
        unsafe { self.0.load(Ordering::Acquire).unwrap_unchecked() }
    }

    pub(crate) fn set(&self, item: &'static T) {
        self.0.store(Some(item), Ordering::Release);
    }
}
