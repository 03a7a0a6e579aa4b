//! What the cache lends.

use crate::engine::{backend, reclaim};
use crate::index::entry::Duty;
use crate::index::hold::Hold;
use crate::{Access, Error, ErrorKind, Location, Registrar, Uncached};
use monitor_core::AddrRange;
use monitor_core::internal::let_reader_finish;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;

/// Keeps a registration valid until it is dropped, whatever is freed or invalidated meanwhile.
///
/// It is one word. It may be cloned, sent to another thread, and outlive its thread and its cache.
/// Dropping it may call the registrar, if it is uncached, or the cache is closed or has no
/// background thread.
#[repr(transparent)]
#[must_use = "the registration may end as soon as the handle is dropped"]
pub struct Handle<R: Registrar> {
    hold: Hold,
    registrar: PhantomData<R>,
}

impl<R: Registrar> Handle<R> {
    /// The hold is on a registered entry of a cache on `R`.
    #[inline]
    pub(crate) fn new(hold: Hold) -> Self {
        Self { hold, registrar: PhantomData }
    }

    /// What the registrar returned.
    #[inline]
    pub fn key(&self) -> &R::Key {
        // SAFETY: `R` registered the entry, which keeps its key for as long as we hold it.
        unsafe { backend::key(self.hold.entry()) }
    }

    /// All that the registration covers, and so all that its key exposes.
    #[inline]
    pub fn range(&self) -> AddrRange {
        self.hold.entry().range()
    }

    /// The registration's rights.
    pub fn access(&self) -> Access {
        self.hold.entry().state().access()
    }

    /// The kind of memory, and its device.
    pub fn location(&self) -> Location {
        self.hold.entry().details.origin.get().location()
    }

    /// Why the registration is not in the cache, if it never was.
    pub fn uncached(&self) -> Option<Uncached> {
        self.hold.entry().details.uncached.get()
    }

    /// Whether the registration was cached and no longer serves new requests. It is still valid,
    /// except in a forked child, where every inherited handle is retired.
    pub fn is_retired(&self) -> bool {
        let_reader_finish();
        let entry = self.hold.entry();
        entry.state().is_retired() || entry.store().is_none()
    }

    /// Drops the last handle of an uncached registration, and says whether it was deregistered.
    ///
    /// Any other handle is dropped too, with [`ErrorKind::StillHeld`]: its key goes on working.
    pub fn revoke(self) -> Result<(), Error> {
        let range = self.range();
        match ManuallyDrop::new(self).hold.release() {
            Some((entry, Duty::Deregister)) => return reclaim::discharge(entry, Duty::Deregister),
            Some((entry, duty)) => drop(reclaim::discharge(entry, duty)),
            None => {}
        }
        Err(Error::new(
            ErrorKind::StillHeld,
            "only the last handle of an uncached registration can revoke it",
        )
        .on(range))
    }

    /// The handle as a word that is never zero, to carry in a work request's `wr_id`.
    #[inline]
    #[must_use = "losing the word leaks the registration"]
    pub fn into_raw(self) -> u64 {
        ManuallyDrop::new(self).hold.0.get() as u64
    }

    /// Turns such a word back into its handle.
    ///
    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw) on a `Handle<R>`, and is turned back only once.
    #[inline]
    pub unsafe fn from_raw(raw: u64) -> Self {
        // SAFETY: `into_raw` never returns zero.
        Self::new(Hold(unsafe { NonZeroUsize::new_unchecked(raw as usize) }))
    }
}

impl<R: Registrar> Clone for Handle<R> {
    fn clone(&self) -> Self {
        Self::new(self.hold.duplicate())
    }
}

impl<R: Registrar> Drop for Handle<R> {
    #[inline]
    fn drop(&mut self) {
        reclaim::release(self.hold);
    }
}

impl<R: Registrar> fmt::Debug for Handle<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("range", &self.range())
            .field("access", &self.access())
            .field("uncached", &self.uncached())
            .finish_non_exhaustive()
    }
}
