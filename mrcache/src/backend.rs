//! A registrar with its key type erased and its panics caught.

use crate::details::KeyCell;
use crate::entry::Entry;
use crate::{Registrar, RegistrarError};
use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) enum Failure {
    Error(RegistrarError),
    /// With the panic's message, if it had one.
    Panic(String),
}

/// Every entry passed in belongs to a store that is open on this backend.
pub(crate) trait Backend: Send + Sync {
    /// Registers the entry's request and stores the key.
    ///
    /// # Safety
    /// The caller has the entry to itself, and it has no key.
    unsafe fn register(&self, entry: &Entry) -> Result<(), Failure>;

    /// # Safety
    /// The entry has a key, and cannot be claimed meanwhile.
    unsafe fn retired(&self, entry: &Entry);

    /// # Safety
    /// The caller has the entry to itself, and it has a key, which this takes.
    unsafe fn deregister(&self, entry: &Entry) -> Result<(), Failure>;
}

const fn is_inline<K>() -> bool {
    size_of::<K>() <= size_of::<KeyCell>() && align_of::<K>() <= align_of::<KeyCell>()
}

/// The entry's key.
///
/// # Safety
/// The entry has a key of type `K`, and keeps it while the reference lives.
#[inline]
pub(crate) unsafe fn key<K>(entry: &Entry) -> &K {
    let cell = entry.details.key.0.get();
    // SAFETY: `register` stored the key, or a box of it, by the same rule.
    unsafe { if is_inline::<K>() { &*cell.cast::<K>() } else { &*cell.cast::<Box<K>>() } }
}

/// `Box::new_uninit`, except that it can fail.
fn try_box<K>() -> Option<Box<MaybeUninit<K>>> {
    if size_of::<K>() == 0 {
        return Some(Box::new_uninit());
    }
    // SAFETY: the size is not zero, and the layout is the one with which the box will free it.
    unsafe {
        let memory = alloc::alloc(Layout::new::<K>());
        (!memory.is_null()).then(|| Box::from_raw(memory.cast()))
    }
}

fn guarded<T>(call: impl FnOnce() -> Result<T, RegistrarError>) -> Result<T, Failure> {
    let outcome = catch_unwind(AssertUnwindSafe(call)).map_err(|payload| {
        let text = payload.downcast_ref::<&str>().map(ToString::to_string);
        Failure::Panic(
            text.or_else(|| payload.downcast_ref::<String>().cloned()).unwrap_or_default(),
        )
    });
    outcome?.map_err(Failure::Error)
}

impl<R: Registrar> Backend for R {
    unsafe fn register(&self, entry: &Entry) -> Result<(), Failure> {
        let cell = entry.details.key.0.get();
        let register = || guarded(|| Registrar::register(self, &entry.request()));
        if is_inline::<R::Key>() {
            let key = register()?;
            // SAFETY: the key fits the cell, which is the caller's alone.
            unsafe { cell.cast::<R::Key>().write(key) };
        } else {
            let no_memory =
                || Failure::Error(RegistrarError::new(libc::ENOBUFS, "no memory for the key"));
            let key = Box::write(try_box().ok_or_else(no_memory)?, register()?);
            // SAFETY: a box fits the cell, which is the caller's alone.
            unsafe { cell.cast::<Box<R::Key>>().write(key) };
        }
        Ok(())
    }

    unsafe fn retired(&self, entry: &Entry) {
        // SAFETY: the caller's promise.
        let key = unsafe { key::<R::Key>(entry) };
        if catch_unwind(AssertUnwindSafe(|| Registrar::retired(self, key, &entry.request())))
            .is_err()
        {
            tracing::warn!(range = %entry.range(), "the registrar panicked on a retirement");
        }
    }

    unsafe fn deregister(&self, entry: &Entry) -> Result<(), Failure> {
        let cell = entry.details.key.0.get();
        // SAFETY: `register` stored it by the same rule, and nobody reads it again.
        let key = unsafe {
            if is_inline::<R::Key>() {
                cell.cast::<R::Key>().read()
            } else {
                *cell.cast::<Box<R::Key>>().read()
            }
        };
        guarded(|| Registrar::deregister(self, key))
    }
}
