//! System calls that pass by the hooks and leave `errno` alone. On the event path: nothing here
//! allocates, locks or panics, and nothing is a cancellation point.

use crate::arch::{self, link::Request};
use libc::c_long;
use monitor_core::page_size;
use mrcache_process::keeping_errno;
use std::io;
use std::mem::MaybeUninit;

/// A result, or an error number.
pub(crate) type Outcome = Result<usize, i32>;

/// Reads the kernel's convention, in which the top 4095 values are errors.
#[inline]
pub(crate) fn outcome(raw: isize) -> Outcome {
    if -4096 < raw && raw < 0 { Err(-raw as i32) } else { Ok(raw as usize) }
}

/// # Safety
///
/// That of the system call.
pub(crate) unsafe fn call<const N: usize>(number: c_long, given: [usize; N]) -> Outcome {
    let args = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise.
    outcome(unsafe { arch::enter_kernel(&Request::new(number as usize, args)) })
}

/// As [`call`], for the code that reports its errors.
///
/// # Safety
///
/// That of the system call.
pub(crate) unsafe fn try_call<const N: usize>(
    number: c_long,
    args: [usize; N],
) -> io::Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { call(number, args) }.map_err(io::Error::from_raw_os_error)
}

/// The end of the heap.
pub(crate) fn program_break() -> Option<usize> {
    // SAFETY: asking for address 0 changes nothing.
    unsafe { call(libc::SYS_brk, [0]) }.ok()
}

/// The size that a System V segment was created with.
pub(crate) fn segment_size(id: usize) -> Option<usize> {
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: the structure is writable, and valid as zeroes. The wrapper makes no hooked call
    // but POWER's multiplexer, which passes this one through.
    unsafe {
        let done = keeping_errno(|| libc::shmctl(id as i32, libc::IPC_STAT, status.as_mut_ptr()));
        (done == 0).then(|| status.assume_init().shm_segsz)
    }
}

/// What `fstat` says about an open file.
pub(crate) fn status_of(fd: usize) -> Option<libc::stat> {
    let mut status = MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: the structure is writable, valid as zeroes, and the kernel's on these processors.
    unsafe {
        call(libc::SYS_fstat, [fd, status.as_mut_ptr() as usize]).ok()?;
        Some(status.assume_init())
    }
}

/// The page size of a file on hugetlbfs.
pub(crate) fn huge_page_size_of_file(fd: usize) -> Option<usize> {
    const HUGETLBFS_MAGIC: u32 = 0x9584_58f6;
    let mut status = MaybeUninit::<libc::statfs>::zeroed();
    // SAFETY: the structure is writable, and valid as zeroes.
    let status = unsafe {
        call(libc::SYS_fstatfs, [fd, status.as_mut_ptr() as usize]).ok()?;
        status.assume_init()
    };
    (status.f_type as u32 == HUGETLBFS_MAGIC).then_some(status.f_bsize as usize)
}

/// The page size of the mapping that has a page at `addr`.
///
/// An `mremap` that changes nothing fails with `EINVAL` only in the middle of a huge page.
pub(crate) fn page_size_at(addr: usize) -> usize {
    let is_inside_huge_page = |addr: usize| {
        // SAFETY: with equal sizes and no flags, nothing changes.
        unsafe { call(libc::SYS_mremap, [addr, page_size(), page_size()]) == Err(libc::EINVAL) }
    };
    let mut size = page_size();
    if addr & (arch::SMALLEST_HUGE_PAGE - 1) == 0 {
        while size < arch::LARGEST_HUGE_PAGE
            && addr & size == 0
            && is_inside_huge_page(addr.wrapping_add(size))
        {
            size <<= 1;
        }
    }
    size
}

/// Copies the caller's words from `addr`, or returns `false` if they cannot be read.
pub(crate) fn read_words(addr: usize, into: &mut [usize]) -> bool {
    let len = size_of_val(into);
    // SAFETY: any bytes make words.
    read_memory(addr, unsafe { std::slice::from_raw_parts_mut(into.as_mut_ptr().cast(), len) })
        == Ok(len)
}

/// Copies this process's bytes from `addr`, as far as they can be read. Returns how many.
pub(crate) fn read_memory(addr: usize, into: &mut [u8]) -> Outcome {
    let (local, remote) = ([into.as_mut_ptr() as usize, into.len()], [addr, into.len()]);
    // SAFETY: each pair has the layout of an `iovec`, and the local one is ours to write.
    unsafe {
        let thread = call(libc::SYS_gettid, [])?;
        let (local, remote) = (local.as_ptr() as usize, remote.as_ptr() as usize);
        call(libc::SYS_process_vm_readv, [thread, local, 1, remote, 1])
    }
}

/// The address at which the program began.
pub(crate) fn entry_point() -> usize {
    // SAFETY: no preconditions. The kernel always supplies this value.
    unsafe { libc::getauxval(libc::AT_ENTRY) as usize }
}

/// How far the main thread's stack may grow, unless there is no limit.
pub(crate) fn stack_limit() -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the structure is writable, and no limit is set.
    _ = unsafe {
        call(libc::SYS_prlimit64, [0, libc::RLIMIT_STACK as usize, 0, &raw mut limit as usize])
    };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

/// Whether the word at `addr` can be read. The kernel fetches a signal mask before it looks at
/// what it is asked to do with it.
pub(crate) fn is_readable(addr: usize) -> bool {
    // SAFETY: the operation is invalid, so nothing changes.
    unsafe { call(libc::SYS_rt_sigprocmask, [usize::MAX, addr, 0, 8]) == Err(libc::EINVAL) }
}

/// Whether the aligned bytes at `addr` can be read, and hold `value`.
pub(crate) fn holds(addr: usize, value: u32) -> bool {
    let compare = (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG) as usize;
    // SAFETY: no waiter is woken or moved, so the call only compares.
    unsafe { call(libc::SYS_futex, [addr, compare, 0, 0, addr, value as usize]) }.is_ok()
}

/// The path of an open file, or `None` if it does not fit.
pub(crate) fn path_of(fd: u32, buffer: &mut [u8]) -> Option<&[u8]> {
    use std::io::Write;
    let mut link = [0_u8; 32];
    write!(&mut link[..], "/proc/self/fd/{fd}").ok()?;
    let (link, into) = (link.as_ptr() as usize, buffer.as_mut_ptr() as usize);
    // SAFETY: zeroes follow the link's name, and the buffer is writable for its length.
    let len =
        unsafe { call(libc::SYS_readlinkat, [libc::AT_FDCWD as usize, link, into, buffer.len()]) };
    buffer.get(..len.ok().filter(|len| *len < buffer.len())?)
}
