//! Where windows come from.

use crate::memory::exposed::Exposer;
use crate::{DynamicWindow, Error, FixedWindow, Group, RemoteRead};
use mrcache::{Access, Cache, Registrar};
use std::borrow::Borrow;
use std::fmt;
use std::time::Duration;

/// Makes windows on one cache.
///
/// The calls that take a [`Group`] are collective: every rank makes them, in the same order. They
/// succeed everywhere, or fail everywhere with the same error and with nothing left pinned.
pub struct Windows<R: Registrar> {
    exposer: Exposer<R>,
    capacity: usize,
    timeout: Duration,
}

impl<R: Registrar> Windows<R> {
    /// `cache` is a [`Cache`], or an `Arc` or a `&'static` of one. `remote_key` says what a peer
    /// needs of a registration: `|key| key.rkey().into()` for verbs.
    ///
    /// This call is local, and allocates as ordinary Rust does. Like that of opening the cache, its
    /// result may be passed through [`agree`](crate::agree).
    pub fn new(
        cache: impl Borrow<Cache<R>> + Send + Sync + 'static,
        remote_key: impl Fn(&R::Key) -> u64 + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let exposer = Exposer::new(cache, remote_key)?;
        Ok(Self { exposer, capacity: 4096, timeout: Duration::from_secs(5) })
    }

    /// For a transport whose remote addresses count from the start of the registration, as
    /// libfabric's do without `FI_MR_VIRT_ADDR`. By default they are virtual addresses.
    #[must_use]
    pub fn with_offset_addressing(self) -> Self {
        Self { exposer: self.exposer.with_offsets(), ..self }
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
        self.exposer.cache()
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
        FixedWindow::new(&self.exposer, group, Some(addr), len, access)
    }

    /// Collective: as [`create`](Self::create), over new, zeroed, page-aligned memory.
    pub fn allocate(
        &self,
        group: &dyn Group,
        len: usize,
        access: Access,
    ) -> Result<FixedWindow<R>, Error> {
        FixedWindow::new(&self.exposer, group, None, len, access)
    }

    /// Collective: a window with no regions yet, which fetches its peers' tables with `reader`.
    pub fn create_dynamic(
        &self,
        group: &dyn Group,
        reader: impl RemoteRead + 'static,
    ) -> Result<DynamicWindow<R>, Error> {
        DynamicWindow::new(&self.exposer, self.capacity, self.timeout, group, reader)
    }
}

impl<R: Registrar> Clone for Windows<R> {
    fn clone(&self) -> Self {
        Self { exposer: self.exposer.clone(), ..*self }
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
