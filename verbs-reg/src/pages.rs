//! The question about host pages that the diagnosis of a failure puts to the kernel.

use mrcache::AddrRange;
use std::ffi::c_void;
use std::io;

/// Whether the range has a page that is not mapped.
pub(crate) fn has_hole(range: AddrRange) -> bool {
    let pages = range.to_pages();
    // SAFETY: with `MS_ASYNC` Linux only checks the range.
    let status = unsafe { libc::msync(pages.start() as *mut c_void, pages.len(), libc::MS_ASYNC) };
    status != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
}
