//! Scratch memory, and the calls that change it.
//!
//! Nothing of Rust's lives in a span, and a slice of one lasts only for a check. That is why the
//! calls here are not marked unsafe: the worst that a wrong scenario can do is to crash.

use crate::library::new_memory_file;
use crate::route::Route;
use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, c_int, c_long};
use mrcache::AddrRange;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use testkit::page_size;

/// The size of most buffers, in pages.
pub(crate) const PAGES: usize = 4;
pub(crate) const HUGE_PAGE: usize = 2 << 20;
pub(crate) const ANONYMOUS: c_int = MAP_PRIVATE | MAP_ANONYMOUS;

/// A range of scratch memory, mapped or not. It is not unmapped when dropped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) addr: usize,
    pub(crate) len: usize,
}

impl Span {
    /// Unmapped addresses, aligned to a huge page, and far from where the kernel and the
    /// allocators put things: a hole here stays open until we fill it.
    pub(crate) fn vacant(len: usize) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(64 << 30);
        Self { addr: NEXT.fetch_add(len.next_multiple_of(HUGE_PAGE) + HUGE_PAGE, Relaxed), len }
    }

    /// A buffer's worth of vacant addresses.
    pub(crate) fn vacant_buffer() -> Self {
        Self::vacant(PAGES * page_size())
    }

    /// A buffer of private, anonymous memory.
    pub(crate) fn anonymous() -> io::Result<Self> {
        Self::vacant_buffer().fill(Route::Unheard)
    }

    /// A buffer that maps the start of `file`, with `MAP_SHARED` or `MAP_PRIVATE`. For the latter
    /// the file stays open, so that a cache can map it again.
    pub(crate) fn of_file(file: &File, sharing: c_int) -> io::Result<Self> {
        if sharing == MAP_PRIVATE {
            std::mem::forget(file.try_clone()?);
        }
        Self::vacant_buffer().map(Route::Unheard, sharing | MAP_FIXED_NOREPLACE, Some(file))
    }

    /// `count` pages from page `first`.
    pub(crate) fn pages(self, first: usize, count: usize) -> Self {
        Self { addr: self.addr + first * page_size(), len: count * page_size() }
    }

    pub(crate) fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    pub(crate) fn range(self) -> AddrRange {
        AddrRange::saturating(self.addr, self.len)
    }

    /// Lends the bytes, which are mapped and writable.
    pub(crate) fn with_bytes<T>(self, body: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: scenarios touch a span from one thread at a time, and only while it is mapped.
        body(unsafe { std::slice::from_raw_parts_mut(self.addr as *mut u8, self.len) })
    }

    /// Makes a call whose first arguments are this address and length.
    pub(crate) fn call(self, route: Route, number: c_long, rest: &[usize]) -> io::Result<usize> {
        let mut args = [self.addr, self.len, 0, 0, 0, 0];
        args[2..][..rest.len()].copy_from_slice(rest);
        // SAFETY: see the top of the file.
        unsafe { route.call(number, &args) }
    }

    pub(crate) fn map(self, route: Route, flags: c_int, file: Option<&File>) -> io::Result<Self> {
        let protection = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let fd = file.map_or(-1, File::as_raw_fd) as usize;
        let addr = self.call(route, libc::SYS_mmap, &[protection, flags as usize, fd])?;
        Ok(Self { addr, ..self })
    }

    /// Maps anonymous memory into a hole. Made unheard, that tells no monitor anything.
    pub(crate) fn fill(self, route: Route) -> io::Result<Self> {
        self.map(route, ANONYMOUS | MAP_FIXED_NOREPLACE, None)
    }

    pub(crate) fn unmap(self, route: Route) -> io::Result<()> {
        self.call(route, libc::SYS_munmap, &[]).map(drop)
    }

    pub(crate) fn advise(self, route: Route, advice: c_int) -> io::Result<()> {
        self.call(route, libc::SYS_madvise, &[advice as usize]).map(drop)
    }

    /// `mremap` onto `target`.
    pub(crate) fn move_to(self, route: Route, target: Self, flags: c_int) -> io::Result<()> {
        let flags = (flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
        self.call(route, libc::SYS_mremap, &[target.len, flags, target.addr]).map(drop)
    }
}

/// A file in memory, twice as long as a buffer.
pub(crate) fn memory_file() -> io::Result<File> {
    let file = new_memory_file()?;
    file.set_len((2 * PAGES * page_size()) as u64)?;
    Ok(file)
}

/// The result of a libc function that returns -1 on failure.
pub(crate) fn checked(result: c_int) -> io::Result<c_int> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
