//! Finding a driver's library by the start of its file name, and its functions in it.

use crate::refusal;
use monitor_core::Refusal;
use mrcache_process::Library;
use mrcache_process::heap::{self, NoMemory};
use std::borrow::Cow;
use std::ffi::{CStr, c_int, c_void};

/// The names under which a driver's library is installed, best first.
#[derive(Clone, Copy)]
pub struct Sonames(&'static [&'static CStr]);

impl Sonames {
    /// # Safety
    ///
    /// The constructors of these libraries are fit to run at any time, on any thread.
    pub const unsafe fn new(names: &'static [&'static CStr]) -> Self {
        Self(names)
    }

    /// Loads the first that can be loaded, or says why none can.
    pub(crate) fn load(self) -> Result<Library, Cow<'static, str>> {
        let mut cause = None;
        for name in self.0 {
            // SAFETY: the promise made to `new`.
            match unsafe { Library::load(name) } {
                Ok(library) => return Ok(library),
                // The error for a library that is not there starts with the bare name.
                Err(error) if error.as_bytes().starts_with(name.to_bytes()) => {}
                Err(error) => cause = Some(error),
            }
        }
        let names = || self.0.iter().map(|name| name.to_bytes().escape_ascii());
        let names = heap::joined(names, " or ");
        Err(cause.unwrap_or_else(|| heap::text(format_args!("{names} was not found"))))
    }
}

/// The loaded libraries whose file names start with `prefix`, in the order of their loading.
/// It takes the loader's lock, and the loader may need memory to open one.
pub fn loaded(prefix: &str) -> impl Iterator<Item = Result<Library, NoMemory>> {
    (0..).map_while(move |nth| {
        let path = path_of_loaded(prefix, nth)?;
        Some(Library::loaded(CStr::from_bytes_until_nul(&path).ok()?).ok_or(NoMemory))
    })
}

/// A function that every driver which is new enough has.
///
/// # Safety
///
/// `F` is a function pointer of the right type.
pub unsafe fn required<F: Copy>(library: Library, name: &CStr) -> Result<F, Refusal> {
    // SAFETY: the caller's promise.
    unsafe { library.optional(name) }.ok_or_else(|| {
        refusal!("{library} has no `{}`: install a newer driver", name.to_bytes().escape_ascii())
    })
}

/// Whether the name of the file at `path` starts with `prefix`.
pub(crate) fn has_prefix(path: &CStr, prefix: &str) -> bool {
    let file = path.to_bytes().rsplit(|&byte| byte == b'/').next();
    file.is_some_and(|file| file.starts_with(prefix.as_bytes()))
}

type Path = [u8; libc::PATH_MAX as usize];

/// The path, followed by zeroes, of the `nth` loaded library whose file name starts with `prefix`.
fn path_of_loaded(prefix: &str, nth: usize) -> Option<Path> {
    /// A fixed buffer, since an allocator may want the loader's lock while it holds its own.
    struct Search<'a> {
        prefix: &'a str,
        skip: usize,
        path: Path,
    }
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, arg: *mut c_void) -> c_int {
        // SAFETY: `arg` is the caller's search. The name is null or a C string, valid for now.
        let (search, path) = unsafe {
            let name = (*info).dlpi_name;
            let path = if name.is_null() { c"" } else { CStr::from_ptr(name) };
            (&mut *arg.cast::<Search>(), path)
        };
        let (is_wanted, path) = (has_prefix(path, search.prefix), path.to_bytes());
        if !is_wanted || path.len() >= search.path.len() {
            return 0;
        }
        if search.skip > 0 {
            search.skip -= 1;
            return 0;
        }
        search.path[..path.len()].copy_from_slice(path);
        1
    }
    let mut search = Search { prefix, skip: nth, path: [0; _] };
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
        let function = $crate::required(
            $library,
            const {
                match ::std::ffi::CStr::from_bytes_with_nul(
                    concat!(stringify!($name), "\0").as_bytes(),
                ) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                }
            },
        )?;
        function
    }};
}
