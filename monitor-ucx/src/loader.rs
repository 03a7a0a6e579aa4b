//! Looking into libraries that are already loaded.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

/// Where names are looked up.
#[derive(Clone, Copy)]
pub(crate) struct Scope(*mut c_void);

impl Scope {
    /// The program and its global libraries. Once a name is found in one, glibc does not
    /// unload it before this library.
    pub(crate) const GLOBAL: Self = Self(libc::RTLD_DEFAULT);

    /// A library that is loaded, privately or not, and from now on stays so.
    pub(crate) fn of(soname: &CStr) -> Option<Self> {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the name is a C string. With `RTLD_NOLOAD` nothing is loaded or run.
        found(unsafe { libc::dlopen(soname.as_ptr(), flags) }).map(Self)
    }

    pub(crate) fn address(self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is never closed, and the name is a C string.
        found(unsafe { libc::dlsym(self.0, name.as_ptr()) }).map(|address| address as usize)
    }
}

/// Leaves no error of ours for the program's `dlerror`.
fn found(result: *mut c_void) -> Option<*mut c_void> {
    if result.is_null() {
        // SAFETY: no preconditions.
        unsafe { libc::dlerror() };
    }
    NonNull::new(result).map(NonNull::as_ptr)
}

/// The file that holds a function to which this library is linked.
pub(crate) fn file_of(function: usize) -> Option<&'static str> {
    // SAFETY: the structure is valid as zeroes. The name lasts as long as the file stays loaded,
    // which one that we are linked to does.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function as *const c_void, &mut info);
        CStr::from_ptr(NonNull::new(info.dli_fname.cast_mut())?.as_ptr()).to_str().ok()
    }
}
