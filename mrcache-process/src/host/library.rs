//! Shared libraries that are found at run time, through `libloading`.
//!
//! This adds what every user in the workspace needs: no other thread forks during a `dlopen`, and
//! a library is never unloaded, so that its functions can be kept. `libloading` copies the loader's
//! message with an allocation that cannot fail. So the calls that `acquire` can reach, which
//! are all but [`Library::function`], go through its `with_dlerror` instead.

use super::stack::with_stack_room;
use crate::fork::without_forks;
use crate::os::heap::{self, NoMemory};
use libloading::os::unix::{self, RTLD_LAZY, with_dlerror};
use std::borrow::Cow;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

/// A shared library that stays loaded for good. It shows as its path.
///
/// No method leaves an error behind for the program's `dlerror`. All take the dynamic loader's
/// lock, and `load` and `loaded` must not be called inside `without_forks`.
#[derive(Clone, Copy, Debug)]
pub struct Library(*mut c_void);

// SAFETY: any thread may use a handle, and this one is never closed.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// The program and its global libraries. Once a name is found in one of them, glibc does not
    /// unload it before this library.
    pub const GLOBAL: Self = Self(libc::RTLD_DEFAULT);

    /// The copy that the process has, or else the one on the search path. An error is the
    /// loader's message.
    ///
    /// # Safety
    ///
    /// The library's constructors are fit to run now, on this thread.
    pub unsafe fn load(name: &CStr) -> Result<Self, Cow<'static, str>> {
        let flags = RTLD_LAZY | libc::RTLD_NODELETE;
        // SAFETY: the caller vouches for the constructors, and no destructor ever runs.
        let open = || NonNull::new(unsafe { libc::dlopen(name.as_ptr(), flags) });
        let describe = |message: &CStr| heap::text(OsStr::from_bytes(message.to_bytes()).display());
        match with_stack_room(|| without_forks(|| Ok(with_dlerror(open, describe)))) {
            Ok(opened) => {
                opened.map(|handle| Self(handle.as_ptr())).map_err(Option::unwrap_or_default)
            }
            Err(NoMemory) => Err("the process is out of memory".into()),
        }
    }

    /// The library of that name or path, if the process has loaded it, privately or not. It is
    /// also `None` if the loader lacks memory.
    pub fn loaded(name: &CStr) -> Option<Self> {
        without_forks(|| Self::loaded_at_once(name).ok_or(NoMemory)).ok()
    }

    /// As [`loaded`](Self::loaded), without waiting for a fork that is under way. It maps nothing
    /// and runs nothing, so there is little that such a fork could copy half done.
    pub fn loaded_at_once(name: &CStr) -> Option<Self> {
        let flags = RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the name is a C string. With `RTLD_NOLOAD` nothing is loaded or run.
        probe(|| unsafe { libc::dlopen(name.as_ptr(), flags) }).map(|handle| Self(handle.as_ptr()))
    }

    /// The address of a symbol of this library or of one that it depends on, if there is one.
    pub fn address(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and the name is a C string.
        probe(|| unsafe { libc::dlsym(self.0, name.as_ptr()) })
    }

    /// A function that the library must have. An error is the loader's message.
    ///
    /// # Safety
    ///
    /// `F` is a function pointer of the right type.
    pub unsafe fn function<F: Copy>(self, name: &CStr) -> Result<F, Cow<'static, str>> {
        // SAFETY: the handle is open and stays so, and the caller vouches for the type.
        unsafe {
            let library = ManuallyDrop::new(unix::Library::from_raw(self.0));
            library.get::<F>(name.to_bytes_with_nul()).map(|symbol| *symbol).map_err(heap::text)
        }
    }

    /// A function that only some versions of the library have. It never allocates.
    ///
    /// # Safety
    ///
    /// `F` is a function pointer of the right type.
    pub unsafe fn optional<F: Copy>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the caller vouches for the type.
        self.address(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

fn probe(ask: impl FnOnce() -> *mut c_void) -> Option<NonNull<c_void>> {
    with_dlerror(|| NonNull::new(ask()), |_| ()).ok()
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// The start of a `struct link_map`.
        #[repr(C)]
        struct LinkMap {
            addr: usize,
            name: *const c_char,
        }
        // The libc crate lacks these on musl.
        const RTLD_DI_LINKMAP: libc::c_int = 2;
        unsafe extern "C" {
            fn dlinfo(handle: *mut c_void, request: libc::c_int, into: *mut c_void) -> libc::c_int;
        }
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: the call writes one pointer. The map and its name last as long as the library.
        let path = unsafe {
            if self.0 != libc::RTLD_DEFAULT {
                dlinfo(self.0, RTLD_DI_LINKMAP, (&raw mut map).cast());
            }
            map.as_ref().map_or(c"the program", |map| CStr::from_ptr(map.name))
        };
        OsStr::from_bytes(path.to_bytes()).display().fmt(f)
    }
}
