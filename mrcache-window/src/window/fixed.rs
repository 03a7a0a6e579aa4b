//! Windows whose memory is set when they are made.

use crate::collective::agree::{self, Subject};
use crate::collective::directory::{Descriptor, Directory, fresh_id};
use crate::memory::exposed::{Exposed, Exposer};
use crate::memory::mapping::map;
use crate::memory::unforked::Unforked;
use crate::{Error, ErrorKind, Group, Remote};
use mrcache::{Access, AcquireOptions, AddrRange, Handle, Registrar};
use mrcache_process::Pages;
use std::fmt;

/// One range of memory on each rank, registered to the byte and outside the cache.
///
/// Dropping it releases this rank's part at once and tells nobody; [`free`](Self::free) waits.
/// In a forked child it has no memory, its calls give [`ErrorKind::Forked`], and dropping it does
/// nothing.
pub struct FixedWindow<R: Registrar> {
    part: Unforked<Part<R>>,
    directory: Directory,
}

/// This rank's memory. The fields are dropped in order, so the registration ends first.
struct Part<R: Registrar> {
    exposed: Option<Exposed<R>>,
    _allocated: Option<Pages>,
}

impl<R: Registrar> FixedWindow<R> {
    /// Makes a window over the memory at `addr`, or over new memory if there is no address.
    pub(crate) fn new(
        exposer: &Exposer<R>,
        group: &dyn Group,
        addr: Option<usize>,
        len: usize,
        access: Access,
    ) -> Result<Self, Error> {
        let (part, directory) = Directory::exchange(group, Subject::FixedWindow, || {
            let allocated = (addr.is_none() && len > 0).then(|| map(len)).transpose()?;
            let addr = addr.or(allocated.as_ref().map(|mapping| mapping.range().start()));
            let expose = |addr| exposer.expose(addr, len, access, AcquireOptions::new().uncached());
            let exposed = addr.filter(|_| len > 0).map(expose).transpose()?;
            let base = exposed.as_ref().map_or(Remote::new(0, 0), Exposed::remote);
            let descriptor = Descriptor { base, len: len as u64, id: fresh_id() };
            Ok((Part { exposed, _allocated: allocated }, descriptor))
        })?;
        Ok(Self { part: Unforked::new(part), directory })
    }

    /// This rank's memory; empty and at zero if it has none.
    pub fn local(&self) -> AddrRange {
        self.handle().map_or(AddrRange::saturating(0, 0), Handle::range)
    }

    /// The registration of this rank's memory, for its local key.
    pub fn handle(&self) -> Option<&Handle<R>> {
        self.part.get().ok()?.exposed.as_ref().map(Exposed::handle)
    }

    /// How many bytes `rank` has.
    pub fn len_of(&self, rank: usize) -> Result<u64, Error> {
        self.part.get()?;
        Ok(self.directory.get(rank)?.len)
    }

    /// Where `len` bytes at `offset` in the memory of `rank` are. It does not communicate.
    pub fn resolve(&self, rank: usize, offset: u64, len: u64) -> Result<Remote, Error> {
        self.part.get()?;
        let Descriptor { base, len: size, .. } = self.directory.get(rank)?;
        if offset.checked_add(len).is_none_or(|end| end > size) {
            let message =
                format_args!("{len} bytes at offset {offset} are outside its {size} bytes");
            return Err(Error::text(ErrorKind::OutOfRange, message).on(rank));
        }
        Ok(base.plus(offset))
    }

    /// Collective: waits for every rank, then deregisters. Complete your own transfers first.
    /// The window is gone even after an error.
    pub fn free(self, group: &dyn Group) -> Result<(), Error> {
        let mut part = self.part.into_inner()?;
        let release = || part.exposed.take().map_or(Ok(()), Exposed::release);
        agree::free(group, self.directory.window_id(), release)
    }
}

impl<R: Registrar> fmt::Debug for FixedWindow<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FixedWindow").field("local", &self.local()).finish_non_exhaustive()
    }
}
