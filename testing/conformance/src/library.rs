//! Loading a library that this program carries inside itself.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};

/// A new, empty file in memory.
pub(crate) fn new_memory_file() -> io::Result<File> {
    // SAFETY: the name is a C string, and the descriptor is new.
    match unsafe { libc::memfd_create(c"scenario".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: as above.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

/// Loads the library with these bytes, which has no constructor. Returns its handle, and the
/// address of its `symbol`.
pub(crate) fn load(bytes: &[u8], symbol: &CStr) -> io::Result<(*mut c_void, usize)> {
    let mut file = new_memory_file()?;
    file.write_all(bytes)?;
    let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    // The loader knows a library by its path, so no other may get this number.
    std::mem::forget(file);
    // SAFETY: both names are C strings, and loading runs no code.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        if handle.is_null() {
            return Err(io::Error::other("the library does not load"));
        }
        Ok((handle, libc::dlsym(handle, symbol.as_ptr()) as usize))
    }
}
