//! Memory that peers can reach.

use crate::error::catch;
use crate::{Error, Remote};
use mrcache::{Access, AcquireOptions, Cache, Handle, Registrar};
use mrcache_process::heap;
use std::borrow::Borrow;
use std::sync::Arc;

type KeyFunction<K> = dyn Fn(&K) -> u64 + Send + Sync;

struct Source<R: Registrar> {
    cache: Box<dyn Borrow<Cache<R>> + Send + Sync>,
    remote_key: Box<KeyFunction<R::Key>>,
}

/// Registers memory through one cache, and knows how that cache's transport addresses it.
pub(crate) struct Exposer<R: Registrar> {
    source: Arc<Source<R>>,
    /// Whether remote addresses count from the start of their registration.
    uses_offsets: bool,
}

impl<R: Registrar> Exposer<R> {
    pub fn new(
        cache: impl Borrow<Cache<R>> + Send + Sync + 'static,
        remote_key: impl Fn(&R::Key) -> u64 + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let source = Source { cache: heap::boxed(cache)?, remote_key: heap::boxed(remote_key)? };
        Ok(Self { source: Arc::new(source), uses_offsets: false })
    }

    pub fn with_offsets(self) -> Self {
        Self { uses_offsets: true, ..self }
    }

    pub fn cache(&self) -> &Cache<R> {
        (*self.source.cache).borrow()
    }

    pub fn expose(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Exposed<R>, Error> {
        let handle = self.cache().acquire_with(addr, len, access, options)?;
        let origin = if self.uses_offsets { handle.range().start() } else { 0 };
        let key = catch(|| Ok((self.source.remote_key)(handle.key())))?;
        Ok(Exposed { handle, remote: Remote::new((addr - origin) as u64, key) })
    }
}

impl<R: Registrar> Clone for Exposer<R> {
    fn clone(&self) -> Self {
        Self { source: self.source.clone(), ..*self }
    }
}

/// A held registration, and how a peer addresses the first byte that was asked for.
pub(crate) struct Exposed<R: Registrar> {
    handle: Handle<R>,
    remote: Remote,
}

impl<R: Registrar> Exposed<R> {
    pub fn handle(&self) -> &Handle<R> {
        &self.handle
    }

    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Gives a cached registration back to the cache, and ends any other.
    pub fn release(self) -> Result<(), Error> {
        if self.handle.uncached().is_none() {
            return Ok(());
        }
        match self.handle.revoke() {
            // The embedder cloned the handle, and so chose to keep the registration.
            Err(error) if error.kind() == mrcache::ErrorKind::StillHeld => Ok(()),
            result => Ok(result?),
        }
    }
}
