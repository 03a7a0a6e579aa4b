//! Taking over what a driver exports.

use monitor_core::{DmaBuf, Refusal};
use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

/// Takes over a descriptor that a driver has exported, and keeps it from programs that this one
/// starts: they would hold the device's memory.
///
/// # Safety
///
/// `fd` is negative, or open and owned by nothing else.
pub unsafe fn adopt_dma_buf(fd: c_int, offset: u64) -> Result<DmaBuf, Refusal> {
    if fd < 0 {
        return Err(Refusal::new("the driver exported a dma-buf without a descriptor"));
    }
    // SAFETY: the caller hands the descriptor over. Should the call be denied, it is still of use.
    unsafe {
        libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        Ok(DmaBuf::new(OwnedFd::from_raw_fd(fd), offset))
    }
}
