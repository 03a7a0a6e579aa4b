//! Memory that shares no page with anything else.

use monitor_range::AddrRange;
use std::sync::atomic::AtomicU64;
use std::{io, ptr, slice};

/// A zeroed private mapping, which is unmapped when it is dropped.
pub struct Pages(AddrRange);

impl Pages {
    /// Maps `len` bytes for reading and writing.
    pub fn new(len: usize) -> io::Result<Self> {
        let (rights, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses an unused address.
        match unsafe { libc::mmap(ptr::null_mut(), len, rights, flags, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            addr => Ok(Self(AddrRange::saturating(addr as usize, len))),
        }
    }

    /// Where the bytes are.
    pub fn range(&self) -> AddrRange {
        self.0
    }

    /// The whole words in them.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, initialised, and ours until it is dropped.
        unsafe { slice::from_raw_parts(self.0.start() as *const _, self.0.len() / 8) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { libc::munmap(self.0.start() as *mut _, self.0.len()) };
    }
}
