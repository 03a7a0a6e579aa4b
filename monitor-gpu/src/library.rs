//! A driver's shared library.

use crate::refusal;
use monitor_core::Refusal;
use monitor_core::internal::heap::{self, NoMemory};
use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::ptr::NonNull;

/// A shared library that stays loaded for good, so that its functions can be kept. It shows as
/// its path.
#[derive(Debug)]
pub struct Library(NonNull<c_void>);

// SAFETY: any thread may use a handle.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// The loaded libraries whose file names start with `prefix`, in the order of their loading.
    /// The loader may need memory to open one.
    pub fn loaded(prefix: &str) -> impl Iterator<Item = Result<Self, NoMemory>> {
        (0..).map_while(move |nth| {
            let path = path_of_loaded(prefix, nth)?;
            // SAFETY: the path ends with a zero. With `RTLD_NOLOAD` nothing is loaded or run.
            Some(
                unsafe { Self::open(path.as_ptr().cast(), libc::RTLD_NOLOAD) }
                    .ok_or_else(|| last_error(|_| NoMemory)),
            )
        })
    }

    /// Loads a library from the search path. An error is the loader's.
    ///
    /// # Safety
    ///
    /// The library's constructors are fit to run now, on this thread.
    pub unsafe fn load(soname: &CStr) -> Result<Self, Cow<'static, str>> {
        // SAFETY: the caller's promise.
        unsafe { Self::open(soname.as_ptr(), 0) }
            .ok_or_else(|| last_error(|said| heap::text(shown(said))))
    }

    unsafe fn open(path: *const c_char, flags: c_int) -> Option<Self> {
        // SAFETY: the caller vouches for the string and the constructors. It is never unloaded.
        NonNull::new(unsafe { libc::dlopen(path, libc::RTLD_LAZY | flags) }).map(Self)
    }

    /// A function of this library or of one that it depends on.
    ///
    /// # Safety
    ///
    /// `F` is a function pointer of the right type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, Refusal> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let mut terminated = [0_u8; 128];
        terminated.iter_mut().take(127).zip(name.bytes()).for_each(|(to, byte)| *to = byte);
        // SAFETY: the handle is open, and the name ends with a zero.
        let address = unsafe { libc::dlsym(self.0.as_ptr(), terminated.as_ptr().cast()) };
        if address.is_null() {
            last_error(|_| ());
            return Err(refusal!("{self} has no `{name}`: install a newer driver"));
        }
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// The start of a `struct link_map`.
        #[repr(C)]
        struct LinkMap {
            addr: usize,
            name: *const c_char,
        }
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: the call writes one pointer. The map and its name last as long as the library.
        let path = unsafe {
            libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            map.as_ref().map_or(c"the driver's library", |map| CStr::from_ptr(map.name))
        };
        shown(path).fmt(f)
    }
}

/// `CStr::to_string_lossy`, without its allocation.
pub(crate) fn shown(text: &CStr) -> impl fmt::Display {
    heap::joined(|| text.to_bytes().utf8_chunks().map(|chunk| chunk.valid()), "\u{fffd}")
}

/// Takes the loader's last error, so that it is not left for the program's `dlerror`.
fn last_error<T>(read: impl FnOnce(&CStr) -> T) -> T {
    // SAFETY: null, or a C string that lasts until this thread's next call to the loader.
    read(unsafe { NonNull::new(libc::dlerror()).map_or(c"", |said| CStr::from_ptr(said.as_ptr())) })
}

type Path = [u8; libc::PATH_MAX as usize];

/// The path, followed by zeroes, of the `nth` loaded library whose file name starts with `prefix`.
fn path_of_loaded(prefix: &str, nth: usize) -> Option<Path> {
    /// A fixed buffer, since an allocator may want the loader's lock while it holds its own.
    struct Search<'a> {
        prefix: &'a [u8],
        skip: usize,
        path: Path,
    }
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, arg: *mut c_void) -> c_int {
        // SAFETY: `arg` is the caller's search. The name is null or a C string, valid for now.
        let (search, path) = unsafe {
            let name = (*info).dlpi_name;
            let path = if name.is_null() { c"" } else { CStr::from_ptr(name) };
            (&mut *arg.cast::<Search>(), path.to_bytes())
        };
        let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        if !file.starts_with(search.prefix) || path.len() >= search.path.len() {
            return 0;
        }
        if search.skip > 0 {
            search.skip -= 1;
            return 0;
        }
        search.path[..path.len()].copy_from_slice(path);
        1
    }
    let mut search = Search { prefix: prefix.as_bytes(), skip: nth, path: [0; _] };
    // SAFETY: the callback matches its argument.
    let found = unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) } != 0;
    found.then_some(search.path)
}

/// A function of a driver, as the function pointer type that the context expects: from the
/// bindings module `$sys` if the calling crate has its `link` feature, else from `$library`.
///
/// Bindings return Rust enums, for which a code newer than they are is undefined behaviour. So
/// only the function's address is taken from them. Use it inside `unsafe`.
#[macro_export]
macro_rules! function {
    ($library:expr, $sys:ident::$name:ident) => {{
        #[cfg(feature = "link")]
        #[allow(clippy::missing_transmute_annotations)]
        let function = ::std::mem::transmute($sys::$name as *const ());
        #[cfg(not(feature = "link"))]
        let function = $library.function(stringify!($name))?;
        function
    }};
}
