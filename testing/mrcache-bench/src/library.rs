//! A library that is built from `contenders`, behind the functions of `contender.h`.

use anyhow::{Result, ensure};
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

/// `request_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Request {
    pub addr: usize,
    pub len: u32,
    pub place: u32,
}

/// One of the loops in `calls.h`.
pub type Calls = unsafe extern "C" fn(*const Request, usize) -> usize;

pub struct Library {
    library: ManuallyDrop<libloading::Library>,
    has_adapters: OnceLock<bool>,
    use_all: unsafe extern "C" fn(*const usize, usize, usize) -> usize,
    fly: unsafe extern "C" fn(*const Request, usize, *mut *mut c_void) -> usize,
    post: unsafe extern "C" fn(*const Request, usize) -> usize,
    complete: extern "C" fn(usize),
    acquire: extern "C" fn(usize, usize, c_int) -> *mut c_void,
    release: unsafe extern "C" fn(*mut c_void),
    tally: extern "C" fn(c_uint),
    registrations: extern "C" fn() -> usize,
    peak_bytes: extern "C" fn() -> usize,
}

/// Handles that a library has given, which are released when this is dropped.
pub struct Handles<'a>(&'a Library, Vec<*mut c_void>);

impl Library {
    pub fn open(path: &str, options: &str, max_entries: usize) -> Result<Self> {
        type Open = unsafe extern "C" fn(*const c_char, usize) -> c_int;
        // SAFETY: the header gives these types, and the library is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(libloading::Library::new(path)?);
            let code = library.get::<Open>(b"contender_open")?(
                CString::new(options)?.as_ptr(),
                max_entries,
            );
            ensure!(code == 0, "{path} failed to open, with code {code}");
            Ok(Self {
                use_all: *library.get(b"contender_use")?,
                fly: *library.get(b"contender_fly")?,
                post: *library.get(b"contender_post")?,
                complete: *library.get(b"contender_complete")?,
                acquire: *library.get(b"contender_acquire")?,
                release: *library.get(b"contender_release")?,
                tally: *library.get(b"contender_tally")?,
                registrations: *library.get(b"contender_registrations")?,
                peak_bytes: *library.get(b"contender_peak_bytes")?,
                has_adapters: OnceLock::new(),
                library,
            })
        }
    }

    /// The loop for one way of calling mrcache, if C has that way.
    pub fn calls(&self, way: &str) -> Result<Option<Calls>> {
        // SAFETY: `calls.h` gives these types, and the library is never unloaded.
        unsafe {
            let open = self.library.get::<extern "C" fn() -> c_int>(b"calls_open")?;
            ensure!(*self.has_adapters.get_or_init(|| open() == 0), "the adapters failed to open");
            Ok(self.library.get(format!("calls_{way}").as_bytes()).ok().map(|it| *it))
        }
    }

    /// Uses `len` bytes at each address, and returns the sum of the keys.
    pub fn use_all(&self, addresses: &[usize], len: usize) -> usize {
        // SAFETY: the pointer and the count are a slice's.
        unsafe { (self.use_all)(addresses.as_ptr(), addresses.len(), len) }
    }

    /// Acquires each address and length, for writing or only for reading.
    pub fn hold(
        &self,
        buffers: impl IntoIterator<Item = (usize, usize)>,
        writes: bool,
    ) -> Result<Handles<'_>> {
        let mut handles = Handles(self, Vec::new());
        for (addr, len) in buffers {
            handles.1.push((self.acquire)(addr, len, writes.into()));
            ensure!(!handles.1[handles.1.len() - 1].is_null(), "a request failed");
        }
        Ok(handles)
    }

    /// Acquires the requests, for another thread to [`complete`](Self::complete).
    pub fn post(&self, requests: &[Request]) -> Result<()> {
        // SAFETY: the pointer and the count are a slice's.
        let sum = unsafe { (self.post)(requests.as_ptr(), requests.len()) };
        ensure!(sum == requests.len(), "a request failed");
        Ok(())
    }

    pub fn complete(&self, count: usize) {
        (self.complete)(count);
    }

    /// Has the registrar add up bytes from now on, and take so many microseconds.
    pub fn tally(&self, delay: u32) {
        (self.tally)(delay);
    }

    pub fn registrations(&self) -> usize {
        (self.registrations)()
    }

    pub fn peak_bytes(&self) -> usize {
        (self.peak_bytes)()
    }
}

impl Handles<'_> {
    /// Makes each request in turn, in the place of the handle that it names.
    ///
    /// # Safety
    /// Each request's place is one of these handles.
    pub unsafe fn fly(&mut self, requests: &[Request]) -> Result<()> {
        // SAFETY: the caller's promise, and the pointer and the count are a slice's.
        let sum = unsafe { (self.0.fly)(requests.as_ptr(), requests.len(), self.1.as_mut_ptr()) };
        ensure!(sum == requests.len(), "a request failed");
        Ok(())
    }
}

impl Drop for Handles<'_> {
    fn drop(&mut self) {
        // SAFETY: the library gave each handle, and it is not used again.
        self.1.iter().filter(|it| !it.is_null()).for_each(|it| unsafe { (self.0.release)(*it) });
    }
}
