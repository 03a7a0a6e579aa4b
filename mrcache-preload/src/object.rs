//! A library that the program has loaded, and the functions in it.

use mrcache_process::Library;
use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSection, ObjectSymbol, SymbolKind};
use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;
use std::{fs, slice};

/// It stays loaded.
#[derive(Clone, Copy)]
pub(crate) struct Loaded {
    pub(crate) library: Library,
    pub(crate) base: usize,
    path: &'static CStr,
}

fn place_of(address: *const c_void) -> Option<libc::Dl_info> {
    let mut place = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and fills in the place on success.
    unsafe { (libc::dladdr(address, place.as_mut_ptr()) != 0).then(|| place.assume_init()) }
}

/// Whether `address` lies in the program or in one of its libraries.
pub(crate) fn is_in_library(address: *const c_void) -> bool {
    place_of(address).is_some()
}

impl Loaded {
    /// The library whose code or data is at `address`.
    pub(crate) fn at(address: *const c_void) -> Option<Self> {
        let place = place_of(address)?;
        // SAFETY: the name lasts as long as the library, which is kept if this returns one.
        let path = unsafe { CStr::from_ptr(place.dli_fname) };
        Some(Self { library: Library::loaded(path)?, base: place.dli_fbase.addr(), path })
    }

    fn path(self) -> &'static Path {
        OsStr::from_bytes(self.path.to_bytes()).as_ref()
    }

    pub(crate) fn file_name(self) -> &'static str {
        self.path().file_name().and_then(OsStr::to_str).unwrap_or_default()
    }

    fn holds(self, address: NonNull<c_void>) -> bool {
        place_of(address.as_ptr()).is_some_and(|place| place.dli_fbase.addr() == self.base)
    }

    /// A function that the library exports itself, and not through one that it depends on.
    pub(crate) fn exported(self, name: &CStr) -> Option<NonNull<c_void>> {
        self.library.address(name).filter(|address| self.holds(*address))
    }

    /// A function that it does not export, from the table of symbols in its file.
    pub(crate) fn private(self, name: &CStr) -> Option<NonNull<c_void>> {
        let bytes = fs::read(self.path()).ok()?;
        let file = ElfFile64::<NativeEndian>::parse(&*bytes).ok()?;
        let symbol = file.symbol_by_name_bytes(name.to_bytes())?;
        let section = file.section_by_index(symbol.section_index()?).ok()?;
        let code = section.data_range(symbol.address(), symbol.size()).ok()??;
        let at = |offset| NonNull::new((self.base + symbol.address() as usize + offset) as *mut _);
        let (first, last) = (at(0)?, at(code.len().checked_sub(1)?)?);
        // The file may have been replaced since it was loaded.
        let is_loaded = symbol.kind() == SymbolKind::Text
            && self.holds(first)
            && self.holds(last)
            // SAFETY: the bytes lie in the library, which stays loaded.
            && unsafe { slice::from_raw_parts(first.as_ptr().cast::<u8>(), code.len()) } == code;
        is_loaded.then_some(first)
    }
}
