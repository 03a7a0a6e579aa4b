//! The two questions about host pages that the diagnosis of a failure puts to the kernel.

use mrcache::AddrRange;
use mrcache::monitor::page_size;
use std::ffi::c_void;
use std::io;

/// A page of zeroes that belongs to nobody else, so that a key for it exposes nothing.
pub(crate) struct ScratchPage(AddrRange);

impl ScratchPage {
    pub(crate) fn new() -> Option<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses a free address.
        let at = unsafe { libc::mmap(std::ptr::null_mut(), page_size(), protection, flags, -1, 0) };
        (at != libc::MAP_FAILED).then(|| Self(AddrRange::saturating(at as usize, page_size())))
    }

    pub(crate) fn range(&self) -> AddrRange {
        self.0
    }
}

impl Drop for ScratchPage {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        unsafe { libc::munmap(self.0.start() as *mut c_void, self.0.len()) };
    }
}

/// Whether the range has a page that is not mapped.
pub(crate) fn has_hole(range: AddrRange) -> bool {
    let pages = range.to_pages();
    // SAFETY: with `MS_ASYNC` Linux only checks the range.
    let status = unsafe { libc::msync(pages.start() as *mut c_void, pages.len(), libc::MS_ASYNC) };
    status != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
}
