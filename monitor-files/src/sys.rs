//! Descriptors, and the questions about files. Nothing here is a cancellation point.
#![expect(unsafe_code, reason = "it calls the kernel")]

use libc::c_long;
use monitor_core::AddrRange;
use mrcache_process::{Thread, leave_descriptors};
use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

pub(crate) fn checked(result: c_long) -> io::Result<usize> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result as usize) }
}

pub(crate) fn is_on_hugetlbfs(fd: RawFd) -> bool {
    const HUGETLBFS_MAGIC: u32 = 0x9584_58f6;
    let mut status = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the call fills the structure when it succeeds.
    unsafe {
        libc::fstatfs(fd, status.as_mut_ptr()) == 0
            && status.assume_init().f_type as u32 == HUGETLBFS_MAGIC
    }
}

/// The target of a link, unless it is too long for `buffer`, which holds zeroes.
pub(crate) fn read_link<'a>(link: &CStr, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    // SAFETY: the path is a C string, and the buffer is writable for its length.
    let len = unsafe { libc::readlink(link.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len()) };
    CStr::from_bytes_until_nul(buffer).ok().filter(|_| len > 0)
}

/// Fills `words` from the file's word number `first` on. Returns whether all were there.
pub(crate) fn read_words(fd: RawFd, first: usize, words: &mut [u64]) -> bool {
    let (len, offset) = (size_of_val(words), first * size_of::<u64>());
    // SAFETY: the buffer is writable for its length.
    unsafe { libc::syscall(libc::SYS_pread64, fd, words.as_mut_ptr(), len, offset) as usize == len }
}

/// Whether all of `pages` is present, by `PAGEMAP_SCAN` of `linux/fs.h`, which needs Linux 6.7.
#[inline]
pub(crate) fn scan_finds_all(pagemap: RawFd, pages: AddrRange) -> io::Result<bool> {
    const PAGE_IS_PRESENT: u64 = 1 << 3;
    const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<Scan>(b'f' as u32, 16);

    /// `struct pm_scan_arg`.
    #[repr(C)]
    #[derive(Default)]
    struct Scan {
        size: u64,
        flags: u64,
        start: u64,
        end: u64,
        walk_end: u64,
        vec: u64,
        vec_len: u64,
        max_pages: u64,
        category_inverted: u64,
        category_mask: u64,
        category_anyof_mask: u64,
        return_mask: u64,
    }

    // Looking for an absent page is a little quicker, but passes over addresses that are unmapped.
    let (start, end, mut run) = (pages.start() as u64, pages.end() as u64, [0_u64; 3]);
    let mut scan = Scan {
        size: size_of::<Scan>() as u64,
        start,
        end,
        vec: run.as_mut_ptr() as u64,
        vec_len: 1,
        category_mask: PAGE_IS_PRESENT,
        return_mask: PAGE_IS_PRESENT,
        ..Scan::default()
    };
    // SAFETY: the kernel writes to `scan`, and one `struct page_region` to `run`.
    checked(unsafe { libc::syscall(libc::SYS_ioctl, pagemap, PAGEMAP_SCAN, &raw mut scan) })?;
    Ok(run == [start, end, PAGE_IS_PRESENT])
}

/// Runs `body` on a thread that has a table of descriptors of its own, and waits for it. Closing a
/// file there leaves the program's POSIX locks on that file alone.
pub(crate) fn with_own_descriptors(body: &mut (dyn FnMut() + Send)) -> io::Result<()> {
    // SAFETY: the body opens what it needs.
    let run = || _ = unsafe { leave_descriptors() }.then(body);
    Thread::run(c"mrcache-open", 128 << 10, run)
}
