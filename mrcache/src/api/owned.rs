//! A handle that owns its buffer.

use super::handle::Handle;
use crate::registrar::Registrar;
use crate::terms::Error;
use std::ops::{Deref, DerefMut};
use std::{error, fmt};

/// A buffer and the handle on its registration, from [`Cache::acquire_owned`](crate::Cache::acquire_owned).
///
/// The memory cannot be freed, moved or resized while this lives, and it borrows nothing, so it may
/// be kept across an `.await` or sent to the thread that sees the completion. It dereferences to
/// the buffer's slice.
#[must_use = "the registration may end, and the buffer is freed, when this is dropped"]
pub struct Owned<R: Registrar, B> {
    // Fields are dropped in order, so the handle goes before the memory.
    handle: Handle<R>,
    buffer: B,
}

impl<R: Registrar, B> Owned<R, B> {
    pub(super) fn new(handle: Handle<R>, buffer: B) -> Self {
        Self { handle, buffer }
    }

    /// What the registrar returned.
    #[inline]
    pub fn key(&self) -> &R::Key {
        self.handle.key()
    }

    /// The handle, for what it says of the registration. A clone of it does not keep the buffer.
    pub fn handle(&self) -> &Handle<R> {
        &self.handle
    }

    /// Drops the handle, and gives the buffer back.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

impl<R: Registrar, B: Deref> Deref for Owned<R, B> {
    type Target = B::Target;

    #[inline]
    fn deref(&self) -> &B::Target {
        &self.buffer
    }
}

impl<R: Registrar, B: DerefMut> DerefMut for Owned<R, B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut B::Target {
        &mut self.buffer
    }
}

impl<R: Registrar, B> fmt::Debug for Owned<R, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owned").field("handle", &self.handle).finish_non_exhaustive()
    }
}

/// A failure of [`Cache::acquire_owned`](crate::Cache::acquire_owned), which loses nothing.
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
