//! Mappings of each kind. None is unmapped unless a test does it: the process is short-lived.

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, c_int};
use monitor_core::{AddrRange, page_size};
use mrcache_process::for_each_mapping;
use std::io;
use std::ops::ControlFlow;

pub const DEFAULT_MAP_LIMIT: usize = 65530;
pub const HUGE_PAGE: usize = 2 << 20;

/// If not, the calling test is skipped.
pub fn has_default_map_limit() -> bool {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let is_default = limit.trim().parse() == Ok(DEFAULT_MAP_LIMIT);
    if !is_default {
        testkit::skip("vm.max_map_count is not the kernel's default");
    }
    is_default
}

pub fn try_map(at: usize, len: usize, flags: c_int, fd: c_int) -> io::Result<AddrRange> {
    // SAFETY: the tests map over nothing but their own memory.
    match unsafe { libc::mmap(at as *mut _, len, PROT_READ | PROT_WRITE, flags, fd, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        addr => Ok(AddrRange::saturating(addr as usize, len)),
    }
}

/// Private anonymous pages between two inaccessible ones, so that they merge with nothing.
pub fn anonymous(pages: usize) -> AddrRange {
    let all = try_map(0, (pages + 2) * page_size(), MAP_PRIVATE | MAP_ANONYMOUS, -1).unwrap();
    // SAFETY: the pages are ours.
    assert_eq!(unsafe { libc::mprotect(all.start() as *mut _, all.len(), libc::PROT_NONE) }, 0);
    map_over(part(all, 1, pages))
}

/// A page that has been written to, so that it will never merge with a neighbour watched before.
pub fn unmergeable_page() -> AddrRange {
    let page = try_map(0, page_size(), MAP_PRIVATE | MAP_ANONYMOUS, -1).unwrap();
    touch(page);
    discard(page);
    page
}

pub fn map_over(range: AddrRange) -> AddrRange {
    try_map(range.start(), range.len(), MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1).unwrap()
}

/// A mapping of a new memfd, `MAP_SHARED` or `MAP_PRIVATE`.
pub fn memfd(pages: usize, flags: c_int) -> AddrRange {
    // The name is longer than the monitor's buffer for names.
    let name = std::ffi::CString::new("n".repeat(200)).unwrap();
    // SAFETY: the name is a C string, and the descriptor is ours.
    unsafe {
        let fd = libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC);
        assert_eq!(libc::ftruncate(fd, (pages * page_size()) as _), 0);
        try_map(0, pages * page_size(), flags, fd).unwrap()
    }
}

/// A System V segment that goes with the process.
pub fn system_v(len: usize, flags: c_int) -> io::Result<AddrRange> {
    // SAFETY: the kernel chooses the address.
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, len, 0o600 | flags);
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        let addr = libc::shmat(id, std::ptr::null(), 0) as isize;
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        assert_ne!(addr, -1);
        Ok(AddrRange::saturating(addr as usize, len))
    }
}

pub fn part(range: AddrRange, first: usize, pages: usize) -> AddrRange {
    AddrRange::saturating(range.start() + first * page_size(), pages * page_size())
}

pub fn touch(range: AddrRange) {
    // SAFETY: the pages are ours and writable.
    unsafe { std::ptr::write_bytes(range.start() as *mut u8, 1, range.len()) };
}

pub fn unmap(range: AddrRange) {
    // SAFETY: the pages are ours, and no reference points into them.
    assert_eq!(unsafe { libc::munmap(range.start() as *mut _, range.len()) }, 0);
}

pub fn advise(range: AddrRange, advice: c_int) -> io::Result<()> {
    // SAFETY: the pages are ours, and no reference points into them.
    match unsafe { libc::madvise(range.start() as *mut _, range.len(), advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn discard(range: AddrRange) {
    advise(range, libc::MADV_DONTNEED).unwrap();
}

/// `to` counts only with `MREMAP_FIXED`.
pub fn remap(range: AddrRange, len: usize, flags: c_int, to: usize) -> io::Result<AddrRange> {
    // SAFETY: both ranges are ours, and no reference points into them.
    match unsafe { libc::mremap(range.start() as *mut _, range.len(), len, flags, to) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        addr => Ok(AddrRange::saturating(addr as usize, len)),
    }
}

/// The process's mappings that overlap `range`.
pub fn mappings_in(range: AddrRange) -> Vec<AddrRange> {
    let mut found = Vec::new();
    for_each_mapping(|mapping| {
        found.extend(mapping.range.overlaps(range).then_some(mapping.range));
        ControlFlow::Continue(())
    })
    .unwrap();
    found
}

/// Registers `range` with a new userfaultfd that asks for no events.
pub fn register_elsewhere(range: AddrRange) -> io::Result<c_int> {
    let mut register = [range.start() as u64, range.len() as u64, 2, 0];
    // SAFETY: the arrays are `struct uffdio_api` and `struct uffdio_register`.
    unsafe {
        let fd = libc::syscall(libc::SYS_userfaultfd, 1) as c_int;
        let api = libc::_IOWR::<[u64; 3]>(0xAA, 0x3F);
        assert_eq!(libc::ioctl(fd, api, &mut [0xAA_u64, 0, 0]), 0);
        match libc::ioctl(fd, libc::_IOWR::<[u64; 4]>(0xAA, 0), &mut register) {
            0 => Ok(fd),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
