//! A handle that owns its buffer.
#![expect(unsafe_code, reason = "it is taken apart at its end, and can be carried as a word")]

use super::buffer::Buffer;
use super::cache::Cache;
use super::handle::Handle;
use crate::engine::AcquireOptions;
use crate::registrar::Registrar;
use crate::terms::{Access, Error, ErrorKind};
use monitor_core::AddrRange;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::{error, fmt, io, ptr};

impl<R: Registrar> Cache<R> {
    /// Takes a [`Buffer`], and keeps it together with a handle on its registration. On failure it
    /// gives the buffer back. A right to write to a shared buffer is [`ErrorKind::Protected`].
    #[inline]
    pub fn acquire_owned<B: Buffer>(
        &self,
        buffer: B,
        access: Access,
    ) -> Result<Owned<R, B>, Refused<B>> {
        self.acquire_owned_with(buffer, access, AcquireOptions::new())
    }

    /// As [`acquire_owned`](Self::acquire_owned), with options.
    #[inline(always)]
    pub fn acquire_owned_with<B: Buffer>(
        &self,
        buffer: B,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Owned<R, B>, Refused<B>> {
        let range = buffer.range();
        if access.writes() && !B::IS_WRITABLE {
            let why = "the buffer is shared and immutable; a device may write only to one such as a `Vec`";
            return Err(Refused { error: Error::new(ErrorKind::Protected, why).on(range), buffer });
        }
        match self.acquire_with(range.start(), range.len(), access, options) {
            Ok(handle) => Ok(Owned {
                parts: ManuallyDrop::new((handle, buffer)),
                transfers_linger: self.config().declared().has_lingering_transfers(),
            }),
            Err(error) => Err(Refused { error, buffer }),
        }
    }
}

/// A buffer and the handle on its registration, from [`Cache::acquire_owned`].
///
/// The memory cannot be freed, moved or resized while this lives, and it borrows nothing, so it may
/// be kept across an `.await` or sent to the thread that sees the completion. It dereferences to
/// the buffer's slice. Code that posts a transfer takes it by value, and ends it in one of two ways:
///
/// - [`into_buffer`](Self::into_buffer) says that the transfer has ended. The registration stays cached.
/// - **Dropping it** says that the transfer may still be running, as when a future is cancelled. The
///   registration is retired, and the buffer is freed only after that has been deregistered, perhaps
///   on another thread. The buffer is leaked if that fails, or if the registrar has
///   [lingering transfers](crate::Capabilities::lingering_transfers).
///
/// It takes no buffer that is borrowed, or whose elements a device could make invalid:
///
/// ```compile_fail,E0597
/// # fn f<R: mrcache::Registrar>(cache: &mrcache::Cache<R>) {
/// let buffer = [0_u8; 64];
/// cache.acquire_owned(&buffer[..], mrcache::Access::LOCAL_READ);
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # fn f<R: mrcache::Registrar>(cache: &mrcache::Cache<R>) {
/// cache.acquire_owned(vec![false; 64], mrcache::Access::LOCAL_WRITE);
/// # }
/// ```
#[must_use = "dropping it retires the registration; `into_buffer` keeps that cached"]
pub struct Owned<R: Registrar, B: Buffer> {
    parts: ManuallyDrop<(Handle<R>, B)>,
    transfers_linger: bool,
}

impl<R: Registrar, B: Buffer> Owned<R, B> {
    /// What the registrar returned.
    #[inline]
    pub fn key(&self) -> &R::Key {
        self.handle().key()
    }

    /// The buffer's own bytes, which are the ones to post.
    #[inline]
    pub fn range(&self) -> AddrRange {
        self.parts.1.range()
    }

    /// The handle, for what it says of the registration.
    #[inline]
    pub fn handle(&self) -> &Handle<R> {
        &self.parts.0
    }

    /// Drops the handle, and gives the buffer back. Call it once no transfer is using the buffer.
    #[inline]
    pub fn into_buffer(self) -> B {
        // SAFETY: this is never dropped, so it is the only use of the parts.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).parts) }.1
    }

    /// Puts it in a `Box`, and returns a word that is never zero, to carry in a work request's `wr_id`.
    #[must_use = "losing the word leaks the buffer and the registration"]
    pub fn into_raw(self) -> u64 {
        Box::into_raw(Box::new(self)).expose_provenance() as u64
    }

    /// Turns such a word back.
    ///
    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw) on an `Owned<R, B>`, and is turned back only once.
    pub unsafe fn from_raw(raw: u64) -> Self {
        // SAFETY: the caller's promise.
        *unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(raw as usize)) }
    }
}

impl<R: Registrar, B: Buffer> Drop for Owned<R, B> {
    fn drop(&mut self) {
        // SAFETY: the parts are not used again.
        let (handle, buffer) = unsafe { ManuallyDrop::take(&mut self.parts) };
        if self.transfers_linger {
            let range = buffer.range();
            mem::forget(buffer);
            mrcache_log::warn!(%range, "a dropped `Owned` is leaked; end it with `into_buffer`");
        } else {
            handle.retire_keeping(buffer);
        }
    }
}

impl<R: Registrar, B: Buffer + Deref> Deref for Owned<R, B> {
    type Target = B::Target;

    #[inline]
    fn deref(&self) -> &B::Target {
        &self.parts.1
    }
}

impl<R: Registrar, B: Buffer + DerefMut> DerefMut for Owned<R, B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut B::Target {
        &mut self.parts.1
    }
}

impl<R: Registrar, B: Buffer> fmt::Debug for Owned<R, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owned").field("handle", self.handle()).finish_non_exhaustive()
    }
}

/// A failure of [`Cache::acquire_owned`], which loses nothing.
#[non_exhaustive]
pub struct Refused<B> {
    /// What has failed.
    pub error: Error,
    /// The caller's buffer.
    pub buffer: B,
}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

impl<B> From<Refused<B>> for io::Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error.into()
    }
}

impl<B> fmt::Debug for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<B> fmt::Display for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> error::Error for Refused<B> {}
