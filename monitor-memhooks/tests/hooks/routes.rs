//! Every way of changing pages through libc, as data.

use libc::{c_int, c_long, c_void};
use monitor_core::AddrRange;
use std::ptr::null_mut;
use testkit::{Pages, page_size};

/// What a route is about to do.
pub struct Change {
    /// Pages that are dropped or replaced.
    pub changed: AddrRange,
    /// Pages close by that are not.
    pub kept: Option<AddrRange>,
    pub run: Box<dyn FnOnce()>,
}

type Addr = *mut c_void;
/// A name, and the function that sets the scene.
pub type Route = (&'static str, fn() -> Change);

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const MOVE_TO: c_int = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
const MADV_GUARD_INSTALL: c_int = 102;

pub const ROUTES: &[Route] = &[
    ("munmap", || middle(|at, len| unsafe { _ = libc::munmap(at, len) })),
    ("munmap, rounded up", || middle(|at, len| unsafe { _ = libc::munmap(at, odd(len)) })),
    ("MAP_FIXED", || middle(|at, len| _ = map(at, len, libc::MAP_FIXED))),
    ("MAP_FIXED, rounded up", || middle(|at, len| _ = map(at, odd(len), libc::MAP_FIXED))),
    ("mremap source", || middle(|at, len| remap(at, len, map(null_mut(), len, 0), MOVE_TO))),
    ("mremap target", || middle(|at, len| remap(map(null_mut(), len, 0), len, at, MOVE_TO))),
    ("mremap, growing", || {
        middle(|at, len| unsafe { _ = libc::mremap(at, len, 2 * len, libc::MREMAP_MAYMOVE) })
    }),
    ("mremap, shrinking", || {
        middle(|at, len| unsafe {
            let page = page_size();
            libc::mremap(at.byte_sub(page), len + page, 1, libc::MREMAP_MAYMOVE);
        })
    }),
    ("MREMAP_DONTUNMAP", || {
        middle(|at, len| remap(at, len, null_mut(), libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP))
    }),
    ("MADV_DONTNEED", || advise(libc::MADV_DONTNEED)),
    ("MADV_DONTNEED_LOCKED", || advise(libc::MADV_DONTNEED_LOCKED)),
    ("MADV_FREE", || advise(libc::MADV_FREE)),
    ("MADV_REMOVE", || advise(libc::MADV_REMOVE)),
    ("MADV_GUARD_INSTALL", || advise(MADV_GUARD_INSTALL)),
    ("advice of the future", || advise(9999)),
    ("posix_madvise", || {
        middle(|at, len| unsafe { _ = libc::posix_madvise(at, len, libc::MADV_FREE) })
    }),
    ("process_madvise", || middle(|at, len| process_madvise(at, len, 1))),
    ("process_madvise, a long vector", || middle(|at, len| process_madvise(at, len, 40))),
    ("remap_file_pages", || {
        middle(|at, len| unsafe { _ = libc::remap_file_pages(at, len, 0, 0, 0) })
    }),
    ("SHM_REMAP", || middle(|at, len| _ = attach(at, len, libc::SHM_REMAP))),
    ("SHM_REMAP with SHM_RND", || {
        middle(|at, len| {
            _ = attach(at.wrapping_byte_add(9), odd(len), libc::SHM_REMAP | libc::SHM_RND)
        })
    }),
    ("shmdt", || detach(false)),
    ("shmdt, after a hole at its start", || detach(true)),
    ("syscall(munmap)", || raw(libc::SYS_munmap, [0, 0])),
    ("syscall(madvise)", || raw(libc::SYS_madvise, [libc::MADV_DONTNEED, 0])),
    ("syscall(mmap)", || raw(libc::SYS_mmap, [READ_WRITE, ANONYMOUS | libc::MAP_FIXED])),
    ("free", free),
    ("brk", shrink_heap),
    #[cfg(target_arch = "aarch64")]
    ("munmap of a tagged pointer", || {
        middle(|at, len| unsafe { _ = libc::munmap(at.map_addr(|addr| addr | 0x5a << 56), len) })
    }),
];

/// A length that the kernel rounds up to `len`.
fn odd(len: usize) -> usize {
    len - page_size() + 1
}

/// Changes the middle two of four pages. They are not given back, as others may get the hole.
fn middle(change: impl FnOnce(Addr, usize) + 'static) -> Change {
    let pages = std::mem::ManuallyDrop::new(Pages::new(4));
    let (addr, len) = (pages.page(1), 2 * page_size());
    Change {
        changed: AddrRange::saturating(addr, len),
        kept: Some(AddrRange::saturating(pages.page(3), page_size())),
        run: Box::new(move || change(addr as Addr, len)),
    }
}

fn map(at: Addr, len: usize, flags: c_int) -> Addr {
    let addr = unsafe { libc::mmap(at, len, READ_WRITE, ANONYMOUS | flags, -1, 0) };
    assert_ne!(addr, libc::MAP_FAILED);
    addr
}

fn remap(from: Addr, len: usize, to: Addr, flags: c_int) {
    unsafe { libc::mremap(from, len, len, flags, to) };
}

fn advise(advice: c_int) -> Change {
    middle(move |at, len| unsafe { _ = libc::madvise(at, len, advice) })
}

fn raw(number: c_long, [third, fourth]: [c_int; 2]) -> Change {
    let (third, fourth) = (third as c_long, fourth as c_long);
    middle(move |at, len| unsafe {
        _ = libc::syscall(number, at, len, third, fourth, -1_isize, 0_usize)
    })
}

/// The range comes last, after empty ones.
fn process_madvise(at: Addr, len: usize, count: usize) {
    let mut vector = [libc::iovec { iov_base: at, iov_len: 0 }; 64];
    vector[count - 1].iov_len = len;
    unsafe {
        let process = libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0);
        let advice = libc::MADV_DONTNEED;
        libc::syscall(libc::SYS_process_madvise, process, vector.as_ptr(), count, advice, 0);
    }
}

fn attach(at: Addr, len: usize, flags: c_int) -> Addr {
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
        let addr = libc::shmat(id, at, flags);
        libc::shmctl(id, libc::IPC_RMID, null_mut());
        assert_ne!(addr as isize, -1, "shmat: {}", std::io::Error::last_os_error());
        addr
    }
}

fn detach(with_hole: bool) -> Change {
    let change = middle(|at, _| assert_eq!(unsafe { libc::shmdt(at) }, 0));
    let at = attach(change.changed.start() as Addr, change.changed.len(), libc::SHM_REMAP);
    if with_hole {
        map(at, page_size(), libc::MAP_FIXED);
    }
    change
}

fn free() -> Change {
    const SIZE: usize = 64 << 20;
    let block = std::hint::black_box(unsafe { libc::malloc(SIZE) });
    let run = Box::new(move || unsafe { libc::free(block) });
    Change { changed: AddrRange::saturating(block as usize, SIZE), kept: None, run }
}

fn shrink_heap() -> Change {
    let page = page_size();
    let start = (unsafe { libc::sbrk(4 * page as isize) } as usize).next_multiple_of(page);
    // The break ends up one byte into the first page, which therefore stays.
    Change {
        changed: AddrRange::saturating(start + page, 2 * page),
        kept: Some(AddrRange::saturating(start, page)),
        run: Box::new(move || assert_eq!(unsafe { libc::brk((start + 1) as Addr) }, 0)),
    }
}
