//! Memory regions, and the key that holds one for each domain.

use crate::Domain;
use crate::sys::{self, Mr};
use mrcache::{AddrRange, DmaBuf};
use mrcache_process::heap::{self, NoMemory};
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::{fmt, io, iter};

/// A registration with one protection domain. It is addressed by virtual address.
pub struct Region(NonNull<Mr>);

// SAFETY: an `ibv_mr` does not change while it is registered, and any thread may deregister it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// The key for this side's work requests.
    #[inline]
    pub fn lkey(&self) -> u32 {
        // SAFETY: only `deregister`, which consumes the region, frees it.
        unsafe { self.0.as_ref().lkey }
    }

    /// The key for a peer's work requests.
    #[inline]
    pub fn rkey(&self) -> u32 {
        // SAFETY: as above.
        unsafe { self.0.as_ref().rkey }
    }

    /// The `struct ibv_mr *`. It stays the cache's: never deregister or reregister it.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// Registers host memory, or device memory that a peer-memory module knows.
    pub(crate) fn register(domain: &Domain, range: AddrRange, flags: c_uint) -> io::Result<Self> {
        let (library, pd, addr) = (domain.library(), domain.as_raw(), range.start());
        // SAFETY: the domain is allocated, and the kernel checks the range.
        Self::checked(unsafe {
            match library.reg_mr_iova2 {
                // Only this call drops the flag on a kernel that does not know it.
                Some(call) if flags & sys::ACCESS_RELAXED_ORDERING != 0 => {
                    call(pd, addr as _, range.len(), addr as u64, flags)
                }
                _ => (library.reg_mr)(pd, addr as _, range.len(), flags as c_int),
            }
        })
    }

    /// `None` if this libibverbs lacks the call.
    pub(crate) fn register_dmabuf(
        domain: &Domain,
        range: AddrRange,
        dmabuf: &DmaBuf,
        flags: c_uint,
    ) -> Option<io::Result<Self>> {
        let call = domain.library().reg_dmabuf_mr?;
        let (iova, fd) = (range.start() as u64, dmabuf.fd.as_raw_fd());
        // SAFETY: the domain is allocated, and the kernel checks the rest.
        Some(Self::checked(unsafe {
            call(domain.as_raw(), dmabuf.offset, range.len(), iova, fd, flags as c_int)
        }))
    }

    pub(crate) fn deregister(self, domain: &Domain) -> io::Result<()> {
        // SAFETY: the region is registered, and this is its last use.
        match unsafe { (domain.library().dereg_mr)(self.0.as_ptr()) } {
            0 => Ok(()),
            // Some providers return -1 and set `errno`.
            ..0 => Err(io::Error::last_os_error()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    fn checked(mr: *mut Mr) -> io::Result<Self> {
        NonNull::new(mr).map(Self).ok_or_else(io::Error::last_os_error)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("lkey", &self.lkey()).field("rkey", &self.rkey()).finish()
    }
}

/// What a handle gives: a [`Region`] for each of the registrar's domains.
#[derive(Debug)]
pub struct Key {
    first: Region,
    others: Room,
}

/// For the regions after the first. Boxed, as the cache keeps a key of two words in its entry.
#[derive(Debug)]
#[expect(clippy::box_collection, reason = "see above")]
pub(crate) struct Room(Option<Box<Vec<Region>>>);

impl Room {
    pub(crate) fn new(regions: usize) -> Result<Self, NoMemory> {
        if regions == 0 {
            return Ok(Self(None));
        }
        let mut room = Vec::new();
        room.try_reserve_exact(regions)?;
        Ok(Self(Some(heap::boxed(room)?)))
    }
}

impl Key {
    /// [`Region::lkey`] in the first domain.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.first.lkey()
    }

    /// [`Region::rkey`] in the first domain.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.first.rkey()
    }

    /// [`Region::as_raw`] in the first domain.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.first.as_raw()
    }

    /// The region in the domain at `index` of [`Verbs::domains`](crate::Verbs::domains).
    #[inline]
    pub fn region(&self, index: usize) -> Option<&Region> {
        match index {
            0 => Some(&self.first),
            _ => self.others.0.as_ref()?.get(index - 1),
        }
    }

    pub(crate) fn new(first: Region, others: Room) -> Self {
        Self { first, others }
    }

    /// The bytes that each of the regions covers.
    pub(crate) fn len(&self) -> usize {
        // SAFETY: the region is registered.
        unsafe { self.first.0.as_ref().length }
    }

    /// Adds one of the regions for which there is room.
    pub(crate) fn push(&mut self, region: Region) {
        if let Some(others) = &mut self.others.0 {
            others.push(region);
        }
    }

    pub(crate) fn into_regions(self) -> impl Iterator<Item = Region> {
        iter::once(self.first).chain(self.others.0.into_iter().flat_map(|others| *others))
    }
}
