//! What a registrar is asked for.

use crate::terms::Access;
use crate::watch::{Location, Origin};
use monitor_core::{AddrRange, DmaBuf, Refusal};
use std::fmt;

/// What a registrar is asked to register.
#[derive(Clone, Copy)]
pub struct Request {
    range: AddrRange,
    access: Access,
    origin: Origin,
}

impl Request {
    /// A request for host memory, for calling a registrar without a cache.
    pub fn new(range: AddrRange, access: Access) -> Self {
        Self { range, access, origin: Origin::default() }
    }

    pub(crate) fn with_origin(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }

    pub(crate) fn with_range(self, range: AddrRange) -> Self {
        Self { range, ..self }
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The bytes: whole pages for a cached registration, cut to the allocation on a device, and
    /// exactly the caller's for one that is known to be uncached.
    pub fn range(&self) -> AddrRange {
        self.range
    }

    /// The rights, as the caller gave them.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The kind of memory, and its device.
    pub fn location(&self) -> Location {
        self.origin.location()
    }

    /// Exports the range as a dma-buf. Only device memory can be exported.
    pub fn export_dmabuf(&self) -> Result<DmaBuf, Refusal> {
        let (monitor, allocation) =
            self.origin.device().ok_or(Refusal::new("host memory has no dma-buf"))?;
        monitor.export(allocation, self.range)
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("range", &self.range)
            .field("access", &self.access)
            .field("location", &self.location())
            .finish()
    }
}
