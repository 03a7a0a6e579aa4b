//! A registrar with its key type erased and its panics caught.

use crate::engine::details::KeyCell;
use crate::index::entry::Entry;
use crate::registrar::Failure;
use crate::{Registrar, RegistrarError};
use monitor_core::internal::heap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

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

    fn locks_device_memory(&self) -> bool;
}

/// A store's hold on its registrar. It ends once the cache and its last entry have gone.
pub(crate) struct Lease {
    backend: NonNull<dyn Backend>,
    is_owner: bool,
}

// SAFETY: it stands for a box of something that is `Send + Sync`.
unsafe impl Send for Lease {}

impl Lease {
    /// One that drops the registrar when it ends.
    pub(crate) fn owning<R: Registrar>(registrar: Box<R>) -> (Self, NonNull<R>) {
        let registrar = NonNull::from(Box::leak(registrar));
        (Self { backend: registrar, is_owner: true }, registrar)
    }

    /// For a forked child, where the lease that it inherited never ends.
    pub(crate) fn inherited(backend: NonNull<dyn Backend>) -> Self {
        Self { backend, is_owner: false }
    }

    /// Valid for as long as the lease.
    pub(crate) fn backend(&self) -> NonNull<dyn Backend> {
        self.backend
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_owner {
            // SAFETY: `owning` leaked the box, and its users have ended with the lease.
            drop(unsafe { Box::from_raw(self.backend.as_ptr()) });
        }
    }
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

impl<R: Registrar> Backend for R {
    fn locks_device_memory(&self) -> bool {
        Failure::catch(|| Ok(Registrar::locks_device_memory(self))).unwrap_or(true)
    }

    unsafe fn register(&self, entry: &Entry) -> Result<(), Failure> {
        let cell = entry.details.key.0.get();
        let register = || Failure::catch(|| Registrar::register(self, &entry.request()));
        if is_inline::<R::Key>() {
            let key = register()?;
            // SAFETY: the key fits the cell, which is the caller's alone.
            unsafe { cell.cast::<R::Key>().write(key) };
        } else {
            let no_memory =
                |_| Failure::from(RegistrarError::new(libc::ENOBUFS, "no memory for the key"));
            let key = Box::write(heap::room().map_err(no_memory)?, register()?);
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
        Failure::catch(|| Registrar::deregister(self, key))
    }
}
