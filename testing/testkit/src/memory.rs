//! Anonymous mappings made through libc.

use std::ptr::null_mut;

/// The size of a base page.
pub fn page_size() -> usize {
    // SAFETY: no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A private, writable, anonymous mapping that is unmapped when dropped.
pub struct Pages {
    /// The first address.
    pub addr: usize,
    /// The size in bytes.
    pub len: usize,
}

impl Pages {
    /// Maps `count` pages. Untouched ones cost nothing.
    pub fn new(count: usize) -> Self {
        let len = count * page_size();
        Self { addr: map(null_mut(), len, 0), len }
    }

    /// The address of page `index`.
    pub fn page(&self, index: usize) -> usize {
        self.addr + index * page_size()
    }

    /// Maps fresh pages over `count` pages from page `first`.
    pub fn replace(&self, first: usize, count: usize) {
        assert!((first + count) * page_size() <= self.len);
        map(self.page(first) as *mut _, count * page_size(), libc::MAP_FIXED);
    }

    /// Discards `count` pages from page `first` with `MADV_DONTNEED`.
    pub fn discard(&self, first: usize, count: usize) {
        assert!((first + count) * page_size() <= self.len);
        // SAFETY: the pages are ours, and no reference points into them.
        let status = unsafe {
            libc::madvise(self.page(first) as *mut _, count * page_size(), libc::MADV_DONTNEED)
        };
        assert_eq!(status, 0, "madvise: {}", std::io::Error::last_os_error());
    }
}

fn map(at: *mut libc::c_void, len: usize, flags: libc::c_int) -> usize {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a fixed address is only ever one inside our own mapping.
    let addr = unsafe { libc::mmap(at, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    assert_ne!(addr, libc::MAP_FAILED, "mmap: {}", std::io::Error::last_os_error());
    addr as usize
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference points into it.
        unsafe { libc::munmap(self.addr as *mut _, self.len) };
    }
}
