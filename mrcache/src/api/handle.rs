//! What the cache lends.
#![expect(unsafe_code, reason = "a handle knows its key's type, and can be carried as a word")]

use crate::engine::{canonical, is_inherited, release, retire_and_release, revoke};
use crate::index::Hold;
use crate::registrar::Registrar;
use crate::terms::{Access, Error, Uncached};
use monitor_core::AddrRange;
use mrcache_process::let_reader_finish;
use mrcache_watch::Location;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

/// Keeps a registration valid until it is dropped, whatever is freed or invalidated meanwhile.
///
/// It is one word. It may be cloned, sent to another thread, and outlive its thread and its cache.
/// Dropping it may call the registrar: if it is uncached, or the cache is closed or has no
/// background thread.
#[repr(transparent)]
#[must_use = "the registration may end as soon as the handle is dropped"]
pub struct Handle<R: Registrar> {
    hold: ManuallyDrop<Hold>,
    /// Invariant, because a subtype of `R` may have another type of key.
    registrar: PhantomData<fn(R) -> R>,
}

impl<R: Registrar> Handle<R> {
    /// The hold is on a registered entry of a cache on `R`.
    #[inline]
    pub(super) fn new(hold: Hold) -> Self {
        Self { hold: ManuallyDrop::new(hold), registrar: PhantomData }
    }

    /// What the registrar returned.
    #[inline]
    pub fn key(&self) -> &R::Key {
        // SAFETY: `R` registered the entry, which keeps its key for as long as we hold it.
        unsafe { self.hold.entry().key().get() }
    }

    /// All that the registration covers, and so all that its key exposes.
    #[inline]
    pub fn range(&self) -> AddrRange {
        self.hold.entry().range()
    }

    /// The registration's rights. Under `rights=any` they may be more than were asked for.
    pub fn access(&self) -> Access {
        self.hold.entry().record().request.get().access()
    }

    /// The kind of memory, and its device.
    pub fn location(&self) -> Location {
        self.hold.entry().record().request.get().location()
    }

    /// Why the cache will not keep the registration, if that was clear when it was made.
    pub fn uncached(&self) -> Option<Uncached> {
        self.hold.entry().record().uncached.get()
    }

    /// Whether the registration was cached and no longer serves new requests. It is still valid,
    /// except in a forked child, where every inherited handle is retired.
    pub fn is_retired(&self) -> bool {
        let_reader_finish();
        let entry = self.hold.entry();
        entry.state().is_retired() || is_inherited(entry)
    }

    /// Drops the last handle of an uncached registration, and says whether it was deregistered.
    ///
    /// Any other handle is dropped too, with [`ErrorKind::StillHeld`](crate::ErrorKind::StillHeld):
    /// its key goes on working.
    pub fn revoke(self) -> Result<(), Error> {
        revoke(self.into_hold())
    }

    /// The same hold, in the form whose [word](Self::into_raw) is the same for every handle of the
    /// registration. A caller may then keep that one word, and turn it back once for each handle
    /// that it stands for. It is quickest straight after the hit, and where the same thread
    /// releases the handle. Otherwise such handles share a count, at two atomic instructions more.
    #[inline]
    pub fn canonical(self) -> Self {
        Self::new(canonical(self.into_hold()))
    }

    /// The first half of a drop, which calls nothing. It may leave a word, to be given to
    /// [`from_raw`](Self::from_raw) and only dropped. For the C library; not stable.
    #[doc(hidden)]
    #[inline(always)]
    pub fn release_quickly(self) -> Option<u64> {
        self.into_hold().release_own().map(|rest| rest.as_raw() as u64)
    }

    /// Retires the registration, and has `buffer` dropped once that has been deregistered.
    pub(super) fn retire_keeping(self, buffer: impl Send + 'static) {
        self.hold.entry().record().kept_buffers.add(buffer);
        retire_and_release(self.into_hold());
    }

    #[inline]
    pub(super) fn into_hold(self) -> Hold {
        // SAFETY: the handle is never dropped, so this is the only use of its hold.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).hold) }
    }

    /// The handle as a word that is never zero, to carry in a work request's `wr_id`.
    #[inline]
    #[must_use = "losing the word leaks the registration"]
    pub fn into_raw(self) -> u64 {
        self.into_hold().as_raw() as u64
    }

    /// Turns such a word back into its handle.
    ///
    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw) on a `Handle<R>`, and is turned back only once
    /// for each time that it came from there.
    #[inline]
    pub unsafe fn from_raw(raw: u64) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { Hold::from_raw(raw as usize) })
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
        // SAFETY: the hold is not used again.
        release(unsafe { ManuallyDrop::take(&mut self.hold) });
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

/// A doctest that converts a `$wrapper` of a registrar to one of that registrar's supertype.
#[cfg(doctest)]
macro_rules! converting {
    ($outcome:literal, $wrapper:literal) => {
        concat!(
            "```",
            $outcome,
            "
use mrcache::{Registrar, RegistrarError, Request};
struct Of<T>(T);
impl<T: Send + Sync + 'static> Registrar for Of<T> {
    type Key = ();
    fn register(&self, _: &Request) -> Result<(), RegistrarError> { Ok(()) }
    fn deregister(&self, _: ()) -> Result<(), RegistrarError> { Ok(()) }
}
use ",
            $wrapper,
            " as Wrapper;
fn convert(it: Wrapper<Of<fn(&u8)>>) -> Wrapper<Of<fn(&'static u8)>> { it }
```"
        )
    };
}

/// That supertype could have another type of key.
#[cfg(doctest)]
#[doc = converting!("", "std::boxed::Box")]
#[doc = converting!("compile_fail,E0308", "mrcache::Handle")]
#[doc = converting!("compile_fail,E0308", "mrcache::Cache")]
struct Invariance;
