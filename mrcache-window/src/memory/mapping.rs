//! Memory that shares no page with anything else.

use crate::{Error, ErrorKind};
use mrcache::AddrRange;
use std::sync::atomic::AtomicU64;
use std::{io, ptr, slice};

/// A zeroed anonymous mapping.
pub(crate) struct Mapping {
    range: AddrRange,
}

impl Mapping {
    pub fn new(len: usize) -> Result<Self, Error> {
        let (rights, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses an unused address.
        let addr = unsafe { libc::mmap(ptr::null_mut(), len, rights, flags, -1, 0) };
        if addr == libc::MAP_FAILED {
            let cause = Error::from(io::Error::last_os_error());
            return Err(cause.within(ErrorKind::System, format_args!("mapping {len} bytes")));
        }
        Ok(Self { range: AddrRange::saturating(addr as usize, len) })
    }

    pub fn range(&self) -> AddrRange {
        self.range
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, initialised, and ours until it is dropped.
        unsafe { slice::from_raw_parts(self.range.start() as *const _, self.range.len() / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { libc::munmap(self.range.start() as *mut _, self.range.len()) };
    }
}
