//! Address ranges that cannot wrap. Used on the event path: nothing here allocates, locks or panics.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The size of a base page on this machine.
#[inline]
pub fn page_size() -> usize {
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    let mut size = SIZE.load(Relaxed);
    if size == 0 {
        std::hint::cold_path();
        // SAFETY: no preconditions. For this name libc only reads a variable, and cannot fail.
        size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        SIZE.store(size, Relaxed);
    }
    size
}

/// aarch64 ignores the top byte of a pointer, so tagged pointers name the same memory.
#[inline]
const fn untag(addr: usize) -> usize {
    if cfg!(target_arch = "aarch64") { addr & (usize::MAX >> 8) } else { addr }
}

/// The bytes from `start` up to, but not including, `end`. Pointer tags are removed.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct AddrRange {
    start: usize,
    end: usize,
}

impl AddrRange {
    /// The whole address space.
    pub const ALL: Self = Self { start: 0, end: usize::MAX };

    /// `len` bytes at `addr`, or `None` if they would wrap around the address space.
    #[inline]
    pub const fn new(addr: usize, len: usize) -> Option<Self> {
        match addr.checked_add(len) {
            Some(_) => Some(Self { start: untag(addr), end: untag(addr) + len }),
            None => None,
        }
    }

    /// `len` bytes at `addr`, cut off at the end of the address space.
    #[inline]
    pub const fn saturating(addr: usize, len: usize) -> Self {
        let start = untag(addr);
        Self { start, end: start.saturating_add(len) }
    }

    /// The bytes of a slice.
    #[inline]
    pub fn of<T>(slice: &[T]) -> Self {
        Self::saturating(slice.as_ptr() as usize, size_of_val(slice))
    }

    /// The first address.
    #[inline]
    pub const fn start(self) -> usize {
        self.start
    }

    /// The address after the last.
    #[inline]
    pub const fn end(self) -> usize {
        self.end
    }

    /// The number of bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.end - self.start
    }

    /// Whether the range has no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Whether `other` lies inside this range.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether the two ranges share a byte.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.intersection(other).is_some()
    }

    /// The bytes that the two ranges share, if any.
    #[inline]
    pub fn intersection(self, other: Self) -> Option<Self> {
        let (start, end) = (self.start.max(other.start), self.end.min(other.end));
        (start < end).then_some(Self { start, end })
    }

    /// The smallest range that contains both.
    #[inline]
    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    /// Every page that the range touches. An empty range stays as it is.
    #[inline(always)]
    pub fn to_pages(self) -> Self {
        if self.is_empty() {
            return self;
        }
        let mask = page_size() - 1;
        Self {
            start: self.start & !mask,
            end: self.end.checked_add(mask).map_or(usize::MAX, |end| end & !mask),
        }
    }
}

impl fmt::Display for AddrRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}..{:#x}", self.start, self.end)
    }
}

impl fmt::Debug for AddrRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
