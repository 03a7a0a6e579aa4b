//! The system calls. None of them changes a byte of the program's, whatever range it is given.

use monitor_range::{AddrRange, page_size};
use mrcache_process::keeping_errno;
use std::ffi::{c_int, c_long, c_ulong, c_void};
use std::io;
use std::ptr::null_mut;
use std::time::Duration;

/// The advice that leaves the contents and the mapping as they are.
#[derive(Clone, Copy)]
pub(crate) enum Advice {
    PopulateRead = 22,
    PopulateWrite = 23,
    Collapse = 25,
}

fn checked(status: c_long) -> io::Result<c_long> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

pub(crate) fn advise(pages: AddrRange, advice: Advice) -> io::Result<()> {
    // SAFETY: no such advice changes what a load gives.
    let status = unsafe { libc::madvise(pages.start() as _, pages.len(), advice as c_int) };
    checked(status.into()).map(drop)
}

/// Whether each of the pages is resident, if `expected`, or else whether none is.
pub(crate) fn residency_is(pages: AddrRange, expected: bool) -> bool {
    let mut states = [0_u8; 512];
    let step = states.len() * page_size();
    (pages.start()..pages.end()).step_by(step).all(|start| {
        let len = step.min(pages.end() - start);
        // SAFETY: the call writes a byte for each page.
        let status = unsafe { libc::mincore(start as _, len, states.as_mut_ptr().cast()) };
        let states = &states[..len / page_size()];
        status == 0 && states.iter().fold(0, |other, it| other | it ^ u8::from(expected)) & 1 == 0
    })
}

/// Whether the process has turned transparent huge pages off, even if only for memory without advice.
pub(crate) fn process_refuses() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0_usize, 0_usize, 0_usize, 0_usize) != 0 }
}

/// The processor time of the calling thread.
pub(crate) fn thread_time() -> Duration {
    // SAFETY: the structure is valid as zeroes, and outlives the call.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// What `get_mempolicy` is asked.
#[derive(Clone, Copy)]
pub(crate) enum Numa {
    ThreadPolicy = 0,
    MappingPolicy = 2,
    NodeOfPage = 3,
}

/// The answer, without a policy's flags. There is none without NUMA, or in some containers.
pub(crate) fn numa(question: Numa, addr: usize) -> Option<c_int> {
    const MODE_FLAGS: c_int = 7 << 13;
    let (mut answer, flags): (c_int, _) = (0, question as c_ulong);
    let addr = if flags == 0 { 0 } else { addr };
    // SAFETY: the call writes only the one number.
    let status = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut answer, 0_usize, 0_usize, addr, flags)
    };
    (status == 0).then_some(answer & !MODE_FLAGS)
}

/// An aligned mapping of the library's own, which is unmapped when it is dropped.
#[derive(Debug)]
pub struct OwnMapping {
    reserved: AddrRange,
    range: AddrRange,
}

impl OwnMapping {
    /// New private memory that asks for huge pages. Both numbers are multiples of the page size.
    pub fn new(len: usize, alignment: usize) -> io::Result<Self> {
        let own = Self::reserve(len, alignment)?;
        let (addr, protection) = (own.addr(), libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the addresses are ours. A kernel without huge pages refuses the advice.
        unsafe {
            checked(libc::mmap(addr, len, protection, flags, -1, 0) as c_long)?;
            libc::madvise(addr, len, libc::MADV_HUGEPAGE);
        }
        Ok(own)
    }

    /// A second mapping of pages of a shared one.
    pub(crate) fn of_shared(pages: AddrRange, alignment: usize) -> io::Result<Self> {
        let own = Self::reserve(pages.len(), alignment)?;
        let (old, flags) =
            (pages.start() as *mut c_void, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: with an old size of 0 the old mapping stays, and the new addresses are ours.
        checked(unsafe { libc::mremap(old, 0, pages.len(), flags, own.addr()) } as c_long)?;
        Ok(own)
    }

    fn reserve(len: usize, alignment: usize) -> io::Result<Self> {
        let (whole, flags) =
            (len.saturating_add(alignment), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses free addresses.
        let start = unsafe { libc::mmap(null_mut(), whole, libc::PROT_NONE, flags, -1, 0) };
        let start = checked(start as c_long)? as usize;
        Ok(Self {
            reserved: AddrRange::saturating(start, whole),
            range: AddrRange::saturating(start.next_multiple_of(alignment), len),
        })
    }

    /// Its bytes.
    pub fn range(&self) -> AddrRange {
        self.range
    }

    fn addr(&self) -> *mut c_void {
        self.range.start() as _
    }

    /// Gives a forked child zeroes in its place, so that no fork shares its pages.
    pub fn wipe_on_fork(&self) {
        // SAFETY: the memory is ours, and stays mapped in a child.
        unsafe { libc::madvise(self.addr(), self.range.len(), libc::MADV_WIPEONFORK) };
    }
}

impl Drop for OwnMapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours.
        keeping_errno(|| unsafe { libc::munmap(self.reserved.start() as _, self.reserved.len()) });
    }
}

/// A userfaultfd that only moves pages (Linux 6.8). It asks for no event and catches no fault.
pub(crate) struct Mover(c_long);

impl Mover {
    pub(crate) fn open() -> io::Result<Self> {
        const USER_MODE_ONLY: c_int = 1;
        const FEATURE_MOVE: u64 = 1 << 16;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY) };
        let mover = Self(checked(fd)?);
        mover.ask(0x3F, [0xAA, FEATURE_MOVE, 0])?;
        Ok(mover)
    }

    /// Moves the pages of `zeroes`, which nobody has written, into the holes at `to`. The kernel
    /// stops at a page that is present there, so a store that races with this is not lost.
    ///
    /// It moves only into a registered range. Write protection is the mode that catches nothing
    /// until a page is protected. Registering splits the mapping, and unregistering joins it again.
    pub(crate) fn move_zeroes(&self, zeroes: OwnMapping, to: usize) -> io::Result<()> {
        const MODE_WRITE_PROTECT: u64 = 2;
        const DO_NOT_WAKE: u64 = 1;
        let [from, to, len] = [zeroes.range.start(), to, zeroes.range.len()].map(|it| it as u64);
        self.ask(0x00, [to, len, MODE_WRITE_PROTECT, 0])?;
        let moved = self.ask(0x05, [to, from, len, DO_NOT_WAKE, 0]);
        // Closing the descriptor would do this too, but a forked child may have a copy.
        let unregistered = self.call(libc::_IOR::<[u64; 2]>(0xAA, 0x01), [to, len]);
        moved.and(unregistered)
    }

    fn ask<const N: usize>(&self, number: u32, words: [u64; N]) -> io::Result<()> {
        self.call(libc::_IOWR::<[u64; N]>(0xAA, number), words)
    }

    fn call<const N: usize>(&self, request: libc::Ioctl, mut words: [u64; N]) -> io::Result<()> {
        // SAFETY: each structure of `linux/userfaultfd.h` is so many words, as its request says.
        let status = unsafe { libc::ioctl(self.0 as c_int, request, words.as_mut_ptr()) };
        checked(status.into()).map(drop)
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours. libc's own `close` is a cancellation point.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}
