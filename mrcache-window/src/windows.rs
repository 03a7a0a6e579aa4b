//! Where windows come from.

use crate::exposed::Exposed;
use crate::{DynamicWindow, Error, FixedWindow, Group, Remote, RemoteRead};
use monitor_core::internal::heap::{self, Shared};
use mrcache::{Access, AcquireOptions, Cache, Registrar};
use std::borrow::Borrow;
use std::fmt;
use std::time::Duration;

type KeyFunction<K> = dyn Fn(&K) -> u64 + Send + Sync;

/// What the windows of one [`Windows`] have in common.
struct Source<R: Registrar> {
    cache: Box<dyn Borrow<Cache<R>> + Send + Sync>,
    remote_key: Box<KeyFunction<R::Key>>,
}

/// Makes windows on one cache.
///
/// The calls that take a [`Group`] are collective: every rank makes them, in the same order. They
/// succeed everywhere, or fail everywhere with the same error and with nothing left pinned.
pub struct Windows<R: Registrar> {
    source: Shared<Source<R>>,
    offsets: bool,
    pub(crate) capacity: usize,
    pub(crate) timeout: Duration,
}

impl<R: Registrar> Windows<R> {
    /// `cache` is a [`Cache`], or an `Arc` or a `&'static` of one. `remote_key` says what a peer
    /// needs of a registration: `|key| key.rkey().into()` for verbs.
    ///
    /// This call is local, and fails without memory. Like that of opening the cache, its result
    /// may be passed through [`agree`](crate::agree).
    pub fn new(
        cache: impl Borrow<Cache<R>> + Send + Sync + 'static,
        remote_key: impl Fn(&R::Key) -> u64 + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let source = Source { cache: heap::boxed(cache)?, remote_key: heap::boxed(remote_key)? };
        let (source, timeout) = (Shared::new(source)?, Duration::from_secs(5));
        Ok(Self { source, offsets: false, capacity: 4096, timeout })
    }

    /// For a transport whose remote addresses count from the start of the registration, as
    /// libfabric's do without `FI_MR_VIRT_ADDR`. By default they are virtual addresses.
    #[must_use]
    pub fn with_offset_addressing(self) -> Self {
        Self { offsets: true, ..self }
    }

    /// How many regions this rank can attach to each dynamic window: 4,096 by default, and from 1
    /// to 1,048,576. Each takes 40 bytes of pinned memory.
    #[must_use]
    pub fn with_capacity(self, regions: usize) -> Self {
        Self { capacity: regions, ..self }
    }

    /// How long a lookup retries while its target is in mid-update: 5 seconds by default.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The cache, for the local buffers of a transfer.
    pub fn cache(&self) -> &Cache<R> {
        (*self.source.cache).borrow()
    }

    /// Collective: a window over `len` bytes of the caller's at `addr`. The length may differ
    /// from rank to rank, and where it is zero the address is ignored.
    pub fn create(
        &self,
        group: &dyn Group,
        addr: usize,
        len: usize,
        access: Access,
    ) -> Result<FixedWindow<R>, Error> {
        FixedWindow::new(self, group, Some(addr), len, access)
    }

    /// Collective: as [`create`](Self::create), over new, zeroed, page-aligned memory.
    pub fn allocate(
        &self,
        group: &dyn Group,
        len: usize,
        access: Access,
    ) -> Result<FixedWindow<R>, Error> {
        FixedWindow::new(self, group, None, len, access)
    }

    /// Collective: a window with no regions yet, which fetches its peers' tables with `reader`.
    pub fn create_dynamic(
        &self,
        group: &dyn Group,
        reader: impl RemoteRead + 'static,
    ) -> Result<DynamicWindow<R>, Error> {
        DynamicWindow::new(self, group, reader)
    }

    pub(crate) fn expose(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Exposed<R>, Error> {
        let handle = self.cache().acquire_with(addr, len, access, options)?;
        let origin = if self.offsets { handle.range().start() } else { 0 };
        let key = crate::error::catch(|| Ok((self.source.remote_key)(handle.key())))?;
        Ok(Exposed { handle, remote: Remote::new((addr - origin) as u64, key) })
    }
}

impl<R: Registrar> Clone for Windows<R> {
    fn clone(&self) -> Self {
        Self { source: self.source.clone(), ..*self }
    }
}

impl<R: Registrar> fmt::Debug for Windows<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Windows")
            .field("capacity", &self.capacity)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
