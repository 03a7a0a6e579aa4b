//! A driver's shared library.

use libloading::os::unix as dl;
use monitor_core::Refusal;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A shared library that stays loaded for good, so that its functions can be kept.
#[derive(Debug)]
pub struct Library {
    handle: ManuallyDrop<dl::Library>,
    path: PathBuf,
}

impl Library {
    /// The loaded libraries whose file names start with `prefix`, in the order of their loading.
    pub fn loaded(prefix: &str) -> impl Iterator<Item = Self> + use<> {
        paths_of_loaded(prefix)
            .into_iter()
            .filter_map(|path| Self::open(path, libc::RTLD_NOLOAD).ok())
    }

    /// Loads a library from the search path. An error is the loader's.
    pub fn load(soname: &str) -> Result<Self, String> {
        Self::open(soname.into(), 0).map_err(|error| error.to_string())
    }

    fn open(path: PathBuf, flags: c_int) -> Result<Self, libloading::Error> {
        // SAFETY: a driver's constructors are fit to run on any thread; it is never unloaded.
        let handle = unsafe { dl::Library::open(Some(&path), dl::RTLD_LAZY | flags) }?;
        Ok(Self { handle: ManuallyDrop::new(handle), path })
    }

    /// The name under which it was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A function of this library or of one that it depends on.
    ///
    /// # Safety
    ///
    /// `F` is a function pointer of the right type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, Refusal> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        match unsafe { self.handle.get::<F>(name.as_bytes()) } {
            Ok(function) => Ok(*function),
            Err(_) => Err(Refusal::new(format!(
                "{} has no `{name}`: install a newer driver",
                self.path.display()
            ))),
        }
    }
}

fn paths_of_loaded(prefix: &str) -> Vec<PathBuf> {
    /// A fixed buffer, since an allocator may want the loader's lock while it holds its own.
    struct Search<'a> {
        prefix: &'a [u8],
        skip: usize,
        path: [u8; libc::PATH_MAX as usize],
        len: usize,
    }
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, arg: *mut c_void) -> c_int {
        // SAFETY: `arg` is the caller's search. The name is null or a C string, valid for now.
        let (search, path) = unsafe {
            let name = (*info).dlpi_name;
            let path = if name.is_null() { c"" } else { CStr::from_ptr(name) };
            (&mut *arg.cast::<Search>(), path.to_bytes())
        };
        let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        if !file.starts_with(search.prefix) || path.len() > search.path.len() {
            return 0;
        }
        if search.skip > 0 {
            search.skip -= 1;
            return 0;
        }
        search.path[..path.len()].copy_from_slice(path);
        search.len = path.len();
        1
    }
    let nth = |skip| {
        let mut search = Search { prefix: prefix.as_bytes(), skip, path: [0; _], len: 0 };
        // SAFETY: the callback matches its argument.
        let found = unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) } != 0;
        found.then(|| OsStr::from_bytes(&search.path[..search.len]).into())
    };
    (0..).map_while(nth).collect()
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
