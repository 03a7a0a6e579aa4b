//! A pointer to a boxed value that a forked child may follow.
//!
//! A fork copies pinned pages there and then, one by one, while other threads go on writing to
//! them, and any page of the heap may be pinned. So a child could get a new pointer and the bytes
//! from before its target was written, or an old pointer and the bytes from after its target was
//! freed. [`Published`] waits out any fork between those two steps.

use std::marker::PhantomData;
use std::ptr::{self, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// Returns once no fork that began before is still copying this process.
///
/// It waits only for the kernel, as an `mmap` or a pin does, and never for a fork's handlers.
pub fn outwait_forks() {
    // SAFETY: asking for address 0 changes nothing. It takes the lock that a fork has throughout.
    unsafe { libc::syscall(libc::SYS_brk, 0_usize) };
}

/// A place for one boxed value, which any thread may read or replace without a lock. Dropping the
/// place drops the value that is in it.
///
/// `Old` says what becomes of a value that is replaced. A `Leaked` one stays valid, so reading
/// is one load and is safe on the event path. A [`Freed`](super::Freed) one is dropped once its
/// readers have left.
pub struct Published<T, Old = Leaked> {
    /// Null, or a box that the place owns.
    current: AtomicPtr<T>,
    old: Old,
    /// Any thread may read the value, and any may be the one to drop it, as with an `Arc`.
    owns: PhantomData<std::sync::Arc<T>>,
}

/// Says that a [`Published`] value is never freed once it has been replaced.
pub struct Leaked;

impl<T, Old> Published<T, Old> {
    pub(super) const fn with(old: Old) -> Self {
        Self { current: AtomicPtr::new(null_mut()), old, owns: PhantomData }
    }

    pub(super) fn old(&self) -> &Old {
        &self.old
    }

    #[inline]
    pub(super) fn load(&self) -> *const T {
        self.current.load(Acquire)
    }

    /// Returns null or the box that was there, which the place no longer owns.
    pub(super) fn swap(&self, new: Option<Box<T>>) -> *mut T {
        self.current.swap(ready(new), AcqRel)
    }
}

impl<T> Published<T> {
    /// A place with nothing in it.
    pub const fn empty() -> Self {
        Self::with(Leaked)
    }

    /// A place with `value` in it.
    pub fn new(value: Box<T>) -> Self {
        let place = Self::empty();
        place.replace(Some(value));
        place
    }

    /// The current value.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: null, or a box that is not freed while the place is borrowed.
        unsafe { self.load().as_ref() }
    }

    /// Publishes `value` if the place is empty, and drops it otherwise. Returns the value that is
    /// then in the place.
    pub fn get_or_set(&self, value: Box<T>) -> &T {
        self.succeed(None, value)
    }

    /// Publishes `value` in place of `seen`, which is leaked, and returns it. If another thread has
    /// replaced `seen` first, it drops `value` and returns that thread's, so that the two agree.
    pub fn succeed(&self, seen: Option<&T>, value: Box<T>) -> &T {
        let (mut expected, fresh) = (address(seen), ready(Some(value)));
        let winner = loop {
            match self.current.compare_exchange(expected, fresh, AcqRel, Acquire) {
                Ok(_) => break fresh,
                Err(now) if now.is_null() => expected = now,
                Err(other) => {
                    // SAFETY: it is our own box, which was never published.
                    drop(unsafe { Box::from_raw(fresh) });
                    break other;
                }
            }
        };
        // SAFETY: a published box is not freed while the place is borrowed.
        unsafe { &*winner }
    }

    /// Publishes `new`, or empties the place. Returns the old value, which is leaked.
    pub fn replace(&self, new: Option<Box<T>>) -> Option<&T> {
        // SAFETY: null, or a box that is never freed.
        unsafe { self.swap(new).as_ref() }
    }

    /// Empties the place if `seen` is still in it, and leaks `seen`.
    pub fn withdraw(&self, seen: &T) {
        _ = self.current.compare_exchange(address(Some(seen)), null_mut(), AcqRel, Acquire);
    }
}

impl<T> Default for Published<T> {
    fn default() -> Self {
        Self::empty()
    }
}

impl<T, Old> Drop for Published<T, Old> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        if !current.is_null() {
            // SAFETY: the place owns the box, and nobody can be reading it.
            drop(unsafe { Box::from_raw(current) });
        }
    }
}

/// The pointer to publish, once no fork can copy it without the value behind it.
fn ready<T>(value: Option<Box<T>>) -> *mut T {
    value.map_or(null_mut(), |value| {
        outwait_forks();
        Box::into_raw(value)
    })
}

fn address<T>(value: Option<&T>) -> *mut T {
    value.map_or(null_mut(), |value| ptr::from_ref(value).cast_mut())
}
