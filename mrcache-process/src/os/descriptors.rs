//! The process's open files. Nothing here allocates, locks or is a cancellation point.

use super::kernel::RawFile;
use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, offset_of};
use std::ops::ControlFlow;
use std::os::fd::RawFd;

/// What `fstat` says about a descriptor. Any number may be given.
pub fn status_of(fd: RawFd) -> io::Result<libc::stat> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: the call fills the structure when it succeeds.
    unsafe {
        match libc::fstat(fd, status.as_mut_ptr()) {
            0 => Ok(status.assume_init()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Visits each descriptor with the name of its file, which is cut short if it is long.
pub fn for_each_descriptor(
    mut visit: impl FnMut(RawFd, &[u8]) -> ControlFlow<()>,
) -> io::Result<()> {
    let folder =
        RawFile::open(c"/proc/thread-self/fd").or_else(|_| RawFile::open(c"/proc/self/fd"))?;
    let (mut records, mut target) = ([0_u8; 1024], [0_u8; 256]);
    loop {
        let (fd, room) = (folder.descriptor(), records.len());
        // SAFETY: the buffer is writable for its length.
        let filled = unsafe { libc::syscall(libc::SYS_getdents64, fd, records.as_mut_ptr(), room) };
        let filled = usize::try_from(filled).map_err(|_| io::Error::last_os_error())?;
        if filled == 0 {
            return Ok(());
        }
        for name in names(&records[..filled]) {
            let Some(listed) = name.to_str().ok().and_then(|name| name.parse().ok()) else {
                continue;
            };
            // SAFETY: the name is a C string, and the buffer is writable for its length.
            let len = unsafe {
                libc::readlinkat(fd, name.as_ptr(), target.as_mut_ptr().cast(), target.len())
            };
            match usize::try_from(len).map_err(|_| io::Error::last_os_error()) {
                Ok(len) if visit(listed, &target[..len]).is_break() => return Ok(()),
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }
}

/// Gives the calling thread a copy of its table of descriptors, and returns whether that worked.
/// Closing a file there leaves the program's POSIX locks on that file alone.
pub fn copy_descriptors() -> bool {
    // SAFETY: it affects this thread alone. It is for kernels before 5.9, and Docker denies it.
    unshare_below(u32::MAX) || unsafe { libc::unshare(libc::CLONE_FILES) == 0 }
}

/// Gives the calling thread an empty table of descriptors, and returns whether that worked.
///
/// # Safety
/// The thread uses none of the descriptors that were open before.
pub unsafe fn leave_descriptors() -> bool {
    let close = |fd: RawFd, name: &[u8]| {
        // The list that is being read is among them.
        if !(name.starts_with(b"/proc/") && name.ends_with(b"/fd")) {
            // SAFETY: it is this thread's copy.
            unsafe { libc::syscall(libc::SYS_close, fd) };
        }
        ControlFlow::Continue(())
    };
    unshare_below(0) || copy_descriptors().then(|| for_each_descriptor(close)).is_some()
}

fn unshare_below(end: u32) -> bool {
    // SAFETY: the table is unshared first, so only this thread's copies are closed.
    unsafe { libc::syscall(libc::SYS_close_range, end, u32::MAX, libc::CLOSE_RANGE_UNSHARE) == 0 }
}

/// The names in the records that `getdents64` has written.
fn names(mut records: &[u8]) -> impl Iterator<Item = &CStr> {
    std::iter::from_fn(move || {
        let len = records.get(offset_of!(libc::dirent64, d_reclen)..)?.first_chunk()?;
        let record = records.split_off(..usize::from(u16::from_ne_bytes(*len)))?;
        CStr::from_bytes_until_nul(record.get(offset_of!(libc::dirent64, d_name)..)?).ok()
    })
}
