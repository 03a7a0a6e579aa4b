//! What a registrar is asked for.

use super::dmabuf::Lent;
use crate::terms::Access;
use monitor_core::{AddrRange, DmaBuf, Refusal};
use mrcache_watch::{Location, Origin};
use std::os::fd::OwnedFd;
use std::{fmt, io};

/// Words that are equal where one registration may serve two requests for the same bytes. They are
/// all zero for a plain request.
pub(crate) type Identity = [u64; 4];

/// What the caller adds to a request, beyond bytes and rights.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras {
    pub(crate) tag: u64,
    pub(crate) argument: usize,
    pub(crate) dmabuf: Option<Lent>,
}

/// What a registrar is asked to register.
#[derive(Clone, Copy)]
pub struct Request {
    range: AddrRange,
    access: Access,
    origin: Origin,
    pub(crate) extras: Extras,
}

impl Request {
    /// A request for host memory, for calling a registrar without a cache.
    pub fn new(range: AddrRange, access: Access) -> Self {
        Self { range, access, origin: Origin::default(), extras: Extras::default() }
    }

    pub(crate) fn with_origin(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }

    pub(crate) fn with_range(self, range: AddrRange) -> Self {
        Self { range, ..self }
    }

    #[inline(always)]
    pub(crate) fn with_extent(&self, range: AddrRange, access: Access) -> Self {
        Self { range, access, origin: self.origin, extras: self.extras }
    }

    /// The request as `retired` gets it, without what the caller has only lent to it.
    #[inline]
    pub(crate) fn without_loans(self) -> Self {
        let dmabuf = self.extras.dmabuf.map(Lent::returned);
        Self { extras: Extras { tag: self.extras.tag, argument: 0, dmabuf }, ..self }
    }

    /// Lets the request outlast the caller's dma-buf descriptor, for as long as the result is kept.
    pub(crate) fn keep_dmabuf_open(&mut self) -> io::Result<Option<OwnedFd>> {
        self.extras.dmabuf.as_mut().map_or(Ok(None), Lent::keep_open)
    }

    #[inline]
    pub(crate) fn identity(&self) -> Identity {
        let [device, inode, base] = self.extras.dmabuf.map_or([0; 3], Lent::identity);
        [self.extras.tag, device, inode, base]
    }

    /// Whether it names another dma-buf at addresses where `older` had one, with the same tag.
    pub(crate) fn supersedes(&self, older: &Self) -> bool {
        self.has_dmabuf()
            && older.has_dmabuf()
            && self.tag() == older.tag()
            && self.range.overlaps(older.range)
    }

    /// Whether no request for other memory can have the same identity.
    #[inline]
    pub(crate) fn has_own_identity(&self) -> bool {
        self.extras.dmabuf.is_none_or(Lent::is_unique)
    }

    /// Whether it may be rounded out to `range`, which must not leave the caller's dma-buf.
    #[inline]
    pub(crate) fn may_grow_to(&self, range: AddrRange) -> bool {
        self.extras.dmabuf.is_none_or(|dmabuf| range == self.range || dmabuf.has(range))
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.origin.device().is_some()
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The bytes. For a cached registration they are whole pages, or on a device the whole
    /// allocation, unless the registrar has just refused those. For one that is known to be uncached,
    /// and for the caller's own dma-buf, they are rounded only to a declared alignment. A request
    /// that asks to be uncached is not rounded at all.
    pub fn range(&self) -> AddrRange {
        self.range
    }

    /// The rights: the caller's, and under `rights=any` perhaps those of an entry that it replaces.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The kind of memory, and its device.
    pub fn location(&self) -> Location {
        self.origin.location()
    }

    /// The caller's [tag](crate::AcquireOptions::tag), or 0.
    pub fn tag(&self) -> u64 {
        self.extras.tag
    }

    /// The caller's [argument](crate::AcquireOptions::argument), or 0. It is 0 in `retired`.
    pub fn argument(&self) -> usize {
        self.extras.argument
    }

    /// Whether the caller has brought a [dma-buf](crate::AcquireOptions::dmabuf) of its own, which
    /// [`export_dmabuf`](Self::export_dmabuf) then gives, whatever the kind of memory.
    pub fn has_dmabuf(&self) -> bool {
        self.extras.dmabuf.is_some()
    }

    /// The range as a dma-buf: the caller's own, or else one that the device's driver exports.
    pub fn export_dmabuf(&self) -> Result<DmaBuf, Refusal> {
        if let Some(lent) = self.extras.dmabuf {
            let refusal =
                Refusal::new("the caller's dma-buf descriptor is closed, or cannot be duplicated");
            return lent.duplicate(self.range.start()).ok_or(refusal);
        }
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
            .field("tag", &self.tag())
            .finish()
    }
}
