//! The options of one request.

use crate::registrar::{Lent, Request};
use crate::terms::{Error, ErrorKind};
use monitor_core::MemoryKind;
use std::hint::black_box;
use std::os::fd::RawFd;

/// How one request departs from the usual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct AcquireOptions {
    pub(super) uncached: bool,
    /// Only `Instance::register_pool` sets it.
    pub(super) is_pool: bool,
    pub(super) is_in_background: bool,
    pub(super) kind: Option<MemoryKind>,
    pub(super) reported_device: Option<u32>,
    tag: u64,
    argument: usize,
    dmabuf: Option<(RawFd, u64)>,
    /// Some option other than the tag has a say in which entries serve the request.
    is_unusual: bool,
}

impl AcquireOptions {
    /// A cached request, for memory of whatever kind it turns out to be.
    pub const fn new() -> Self {
        Self {
            uncached: false,
            is_pool: false,
            is_in_background: false,
            kind: None,
            reported_device: None,
            tag: 0,
            argument: 0,
            dmabuf: None,
            is_unusual: false,
        }
    }

    /// Registers exactly the given bytes, for this request alone: for a key that goes to a peer
    /// who must see no more. Dropping the last handle deregisters at once, and
    /// [`Handle::revoke`](crate::Handle::revoke) also says whether that worked.
    pub const fn uncached(self) -> Self {
        Self { uncached: true, ..self }.summed_up()
    }

    /// States the kind of memory. Host memory is taken on trust, which spares a miss its calls
    /// to the GPU drivers. For a device kind, an error says what is missing.
    pub const fn kind(self, kind: MemoryKind) -> Self {
        Self { kind: Some(kind), ..self }.summed_up()
    }

    /// States that the memory is of this kind and on this device, and promises to pass each free of
    /// it to [`manual::report`](crate::monitor::manual::report) before the address can be reused.
    /// It is then cached with no monitor, and no driver is asked about it. A free that is not
    /// reported leaves a stale entry.
    pub const fn reported_device(self, kind: MemoryKind, device: u32) -> Self {
        Self { reported_device: Some(device), ..self.kind(kind) }
    }

    /// Keeps the request apart from those with another tag: they neither serve it nor merge with
    /// it. The tag might stand for a set of NICs, or for flags. The registrar gets it through
    /// [`Request::tag`](crate::Request::tag). The default is 0.
    pub const fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// A word that the registrar gets through [`Request::argument`](crate::Request::argument) if
    /// the request misses. It plays no part in finding an entry, and is not kept.
    pub const fn argument(self, argument: usize) -> Self {
        Self { argument, ..self }
    }

    /// Says that the request's first byte lies at `offset` in the dma-buf `fd`. The registrar gets
    /// it through [`Request::export_dmabuf`](crate::Request::export_dmabuf).
    ///
    /// Only a request that names the same dma-buf at the same addresses is served by the entry, so
    /// it is never stale, whatever the memory is and whichever descriptor names it. That costs each
    /// request an `fstat`. The entry keeps the memory in use until it is evicted, until a request
    /// names another dma-buf at its addresses, or until it is retired by a monitor, by [`Cache::invalidate`](crate::Cache::invalidate) or by
    /// [`reclaim_freed`](crate::reclaim_freed).
    ///
    /// # Safety
    /// `fd` stays open until each call that is given these options has returned. It remains the
    /// caller's, who may close it then.
    #[expect(unsafe_code, reason = "the descriptor is only borrowed")]
    pub const unsafe fn dmabuf(self, fd: RawFd, offset: u64) -> Self {
        Self { dmabuf: Some((fd, offset)), ..self }.summed_up()
    }

    pub(crate) const fn in_background(self) -> Self {
        Self { is_in_background: true, ..self }
    }

    const fn summed_up(self) -> Self {
        let is_on_device = matches!(self.kind, Some(kind) if !kind.is_host());
        Self { is_unusual: self.uncached || self.dmabuf.is_some() || is_on_device, ..self }
    }

    /// The tag, if no other option has a say in which entries serve the request.
    #[inline(always)]
    pub(crate) fn tag_alone(&self) -> Option<u64> {
        (!self.is_unusual).then_some(self.tag)
    }

    /// A copy that the compiler cannot take for the original, which may then stay in registers.
    #[inline(always)]
    pub(crate) fn copied(self) -> Self {
        self.tag(black_box(self.tag))
    }

    /// Adds to `request` those of the options that the registrar gets to see.
    #[inline(always)]
    pub(crate) fn add_to(&self, request: &mut Request) -> Result<(), Error> {
        (request.extras.tag, request.extras.argument) = (self.tag, self.argument);
        if let Some((fd, offset)) = self.dmabuf {
            let range = request.range();
            request.extras.dmabuf =
                Some(Lent::identify(fd, range.start(), offset).map_err(|cause| {
                    let error =
                        Error::new(ErrorKind::Device, "the dma-buf's descriptor cannot be used");
                    error.caused_by("".into(), cause.raw_os_error()).on(range)
                })?);
        }
        Ok(())
    }
}
