//! A shared library, found at run time.

use monitor_core::Refusal;
use monitor_core::internal::heap::text;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fmt::{self, Display};
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

/// A library that stays loaded for good, so that its functions can be kept.
pub(crate) struct Library(NonNull<c_void>);

impl Library {
    /// The copy that the process has, or else the one on the search path.
    pub(crate) fn load(soname: &CStr) -> Result<Self, Refusal> {
        let failed = || text(format_args!("cannot load {}: {}", lossy(soname), loader_error()));
        Self::open(soname, libc::RTLD_NODELETE).ok_or_else(|| Refusal::new(failed()))
    }

    /// glibc, unless the program is static or runs on another libc.
    pub(crate) fn glibc() -> Option<Self> {
        Self::open(c"libc.so.6", libc::RTLD_NOLOAD)
    }

    fn open(soname: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the name is a C string, and the peers' constructors are fit to run on any thread.
        NonNull::new(unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | flags) }).map(Self)
    }

    /// The address of a symbol of this library or of one that it depends on.
    pub(crate) fn address(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed, and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }

    /// # Safety
    ///
    /// `F` is a function pointer of the right type.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F, Refusal> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        let missing = || Refusal::new(text(format_args!("too old: {}", loader_error())));
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&self.address(name).ok_or_else(missing)?) })
    }
}

/// What the dynamic loader says of this thread's last failure.
fn loader_error() -> impl Display {
    // SAFETY: null, or a C string that lasts until this thread next calls the loader.
    fmt::from_fn(|f| unsafe {
        match NonNull::new(libc::dlerror()) {
            Some(text) => lossy(CStr::from_ptr(text.as_ptr())).fmt(f),
            None => f.write_str("the loader gives no reason"),
        }
    })
}

fn lossy(text: &CStr) -> impl Display {
    OsStr::from_bytes(text.to_bytes()).display()
}
