//! The kernel's interface: `linux/userfaultfd.h`.
//! The reader calls in here, so nothing allocates, locks or panics.

use monitor_core::{AddrRange, page_size};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::{io, ptr};

const USER_MODE_ONLY: libc::c_int = 1;
const API: u64 = 0xAA;
const MODE_WRITE_PROTECT: u64 = 1 << 1;

const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;
const FEATURE_WP_ASYNC: u64 = 1 << 15;

pub(crate) const EVENT_REMAP: u8 = 0x14;
pub(crate) const EVENT_REMOVE: u8 = 0x15;
pub(crate) const EVENT_UNMAP: u8 = 0x16;

const UFFDIO_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x3F);
const UFFDIO_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x00);
const UFFDIO_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xAA, 0x01);
const UFFDIO_WRITEPROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x06);
const UFFDIO_CONTINUE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x07);

/// `struct uffd_msg`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Message {
    pub(crate) event: u8,
    reserved: [u8; 7],
    pub(crate) arguments: [u64; 3],
}

fn checked(result: libc::c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// # Safety
///
/// `T` must be the structure that `request` reads and writes, and its pointers must be valid.
unsafe fn ioctl<T>(fd: RawFd, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller vouches for the argument.
    checked(unsafe { libc::ioctl(fd, request, ptr::from_mut(argument)) }.into()).map(drop)
}

fn is_invalid<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
}

/// A new userfaultfd that does not block.
pub(crate) fn userfaultfd() -> io::Result<OwnedFd> {
    let open = |flags: libc::c_int| {
        let flags = flags | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the call takes no pointer.
        checked(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })
    };
    let mut opened = open(USER_MODE_ONLY);
    if is_invalid(&opened) {
        opened = open(0); // The flag came with Linux 5.11.
    }
    // SAFETY: the descriptor is new, so nobody else owns it.
    opened.map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Asks for events, and, where the kernel offers it (6.7), for leave to watch any kind of mapping.
pub(crate) fn enable_events(fd: RawFd) -> io::Result<()> {
    let events = FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP;
    // SAFETY: this is `struct uffdio_api`.
    let enable = |features: u64| unsafe { ioctl(fd, UFFDIO_API, &mut [API, features, 0]) };
    let enabled = enable(events | FEATURE_WP_ASYNC);
    if is_invalid(&enabled) { enable(events) } else { enabled }
}

/// Registers whole pages in write-protect mode. We protect none, so no fault is ever sent.
pub(crate) fn register(fd: RawFd, range: AddrRange) -> io::Result<()> {
    let mut argument = [range.start() as u64, range.len() as u64, MODE_WRITE_PROTECT, 0];
    // SAFETY: this is `struct uffdio_register`.
    unsafe { ioctl(fd, UFFDIO_REGISTER, &mut argument) }
}

pub(crate) fn unregister(fd: RawFd, range: AddrRange) -> io::Result<()> {
    // SAFETY: this is `struct uffdio_range`.
    unsafe { ioctl(fd, UFFDIO_UNREGISTER, &mut [range.start() as u64, range.len() as u64]) }
}

/// Whether write-protect mode works, tried on a page of our own. It causes no event.
pub(crate) fn try_write_protect_mode(fd: RawFd) -> io::Result<()> {
    let (size, flags) = (page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel chooses the address.
    let page = unsafe { libc::mmap(ptr::null_mut(), size, libc::PROT_NONE, flags, -1, 0) };
    if page == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    let range = AddrRange::saturating(page as usize, size);
    let registered = register(fd, range);
    if registered.is_ok() {
        // On failure the page has to stay: nobody would read the event of its unmapping.
        unregister(fd, range)?;
    }
    // SAFETY: the page is ours.
    unsafe { libc::munmap(page, size) };
    registered
}

/// Whether some thread has begun to change a watched mapping, and has yet to resume after its
/// event. The kernel tests that before it rejects the empty range.
pub(crate) fn is_change_pending(fd: RawFd) -> io::Result<bool> {
    // SAFETY: this is `struct uffdio_writeprotect`.
    match unsafe { ioctl(fd, UFFDIO_WRITEPROTECT, &mut [0_u64; 3]) } {
        Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => Ok(true),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(false),
        Err(error) => Err(error),
        Ok(()) => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// Whether `pages` lie within one mapping that is registered, or `None` while a change is pending.
/// It needs Linux 5.13.
///
/// The request would map pages that a file has in memory already, as a fault would. The kernel
/// first looks for the mapping, and then turns the request down for anonymous memory.
pub(crate) fn is_in_one_registered_mapping(fd: RawFd, pages: AddrRange) -> Option<bool> {
    const DO_NOT_WAKE: u64 = 1;
    let mut argument = [pages.start() as u64, pages.len() as u64, DO_NOT_WAKE, 0];
    // SAFETY: this is `struct uffdio_continue`.
    match unsafe { ioctl(fd, UFFDIO_CONTINUE, &mut argument) }.map_err(|it| it.raw_os_error()) {
        // The same error says that only the first pages have been mapped.
        Err(Some(libc::EAGAIN)) => (argument[3].cast_signed() > 0).then_some(true),
        Ok(()) | Err(Some(libc::EINVAL | libc::EEXIST | libc::EFAULT)) => Some(true),
        Err(_) => Some(false),
    }
}

/// Sleeps until there is a message. Without `block`, only tries the call.
pub(crate) fn wait_for_message(fd: RawFd, block: bool) -> io::Result<()> {
    let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut zero = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let timeout = if block { ptr::null_mut() } else { &raw mut zero };
    // SAFETY: the structures outlive the call, and there is no signal mask.
    checked(unsafe {
        libc::syscall(libc::SYS_ppoll, &raw mut wanted, 1_usize, timeout, 0_usize, 0_usize)
    })
    .map(drop)
}

/// Takes the waiting messages, which lets the threads that sent them go on.
pub(crate) fn read_messages(fd: RawFd, buffer: &mut [Message]) -> io::Result<&[Message]> {
    let all = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: size_of_val(buffer) };
    let or_none = |result| match checked(result) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other,
    };
    // An unread event blocks its thread for good, so a filter on one call must not stop us.
    // SAFETY: the buffer is writable for its length, and any bytes make a `Message`.
    let bytes = unsafe {
        or_none(libc::syscall(libc::SYS_read, fd, all.iov_base, all.iov_len))
            .or_else(|_| or_none(libc::syscall(libc::SYS_readv, fd, &raw const all, 1_usize)))
    }?;
    Ok(buffer.get(..bytes / size_of::<Message>()).unwrap_or_default())
}

/// Gives the calling thread a descriptor table of its own, with only `fd` in it. `fd` is not 0.
pub(crate) fn keep_only(fd: RawFd) -> io::Result<()> {
    let close = |first: RawFd, last: libc::c_uint, flags: libc::c_uint| {
        // SAFETY: the first call unshares the table, so only this thread's copies are closed.
        checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) })
    };
    close(fd + 1, libc::c_uint::MAX, libc::CLOSE_RANGE_UNSHARE)?;
    close(0, (fd - 1).cast_unsigned(), 0).map(drop)
}
