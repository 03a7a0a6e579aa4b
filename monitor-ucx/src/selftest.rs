//! Proving that UCX hears a call to each function. Every call is one that changes nothing.
//!
//! Three functions are not called. Under UCX `brk` and `sbrk` store the break, which would race
//! with `malloc` on other threads, and `shmdt` aborts if `/proc/self/maps` cannot be read. UCX
//! hooks them before `madvise`, and gives up at its first failure.

use crate::entries::Entries;
use crate::sys;
use monitor_core::page_size;
use mrcache_process::{heap, this_thread};
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::{fmt, io};

type Addr = *mut c_void;

const CALLS: [(c_int, &str); 5] = [
    (sys::MMAP, "mmap"),
    (sys::MUNMAP, "munmap"),
    (sys::MREMAP, "mremap"),
    (sys::MADVISE, "madvise"),
    (sys::SHMAT, "shmat"),
];

/// The thread that runs the test, or 0.
static TESTER: AtomicUsize = AtomicUsize::new(0);
/// The calls that UCX has reported on that thread.
static HEARD: AtomicI32 = AtomicI32::new(0);

/// Notes a call that UCX reports. On the event path: it only records.
pub(crate) fn hear(call: c_int) {
    if TESTER.load(Relaxed) == this_thread() {
        HEARD.fetch_or(call, Relaxed);
    }
}

/// Showing it takes the dynamic loader's lock.
pub(crate) enum Failure {
    NoPage(io::Error),
    /// The name of one of libc's functions.
    Unhooked(&'static str),
    /// The name and the address of a function that stands in for libc's.
    Bypassed(&'static str, usize),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoPage(error) => {
                write!(f, "cannot test UCX's hooks: mmap: {}", heap::shown(error))
            }
            Self::Unhooked(name) => write!(
                f,
                "UCX did not hear a call to {name}: another library has patched over its hooks, \
                 or UCX_MEM_MMAP_HOOK_MODE is not `bistro`"
            ),
            Self::Bypassed(name, function) => write!(
                f,
                "UCX did not hear a call to {name}: {} has one of its own, which bypasses libc's; \
                 choose another monitor",
                sys::file_of(*function).unwrap_or("the program")
            ),
        }
    }
}

/// One thread at a time may run it, once UCX has the handler that calls [`hear`].
pub(crate) fn run(entries: &Entries) -> Result<(), Failure> {
    let [mmap, munmap, mremap, madvise, shmat, ..] = entries.addresses();
    let linked: [*const (); CALLS.len()] = [
        libc::mmap as _,
        libc::munmap as _,
        libc::mremap as _,
        libc::madvise as _,
        libc::shmat as _,
    ];
    let linked = linked.map(|function| function as usize);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the page is ours, and both lists are in the order of `CALLS`.
    unsafe {
        // UCX's own caches hear these calls too, so they name a page that nobody has registered.
        let page = libc::mmap(null_mut(), page_size(), libc::PROT_NONE, flags, -1, 0);
        if page == libc::MAP_FAILED {
            return Err(Failure::NoPage(io::Error::last_os_error()));
        }
        let failure = first_unheard([mmap, munmap, mremap, madvise, shmat], page)
            .map(|at| Failure::Unhooked(CALLS[at].1))
            .or_else(|| {
                first_unheard(linked, page).map(|at| Failure::Bypassed(CALLS[at].1, linked[at]))
            });
        libc::munmap(page, page_size());
        failure.map_or(Ok(()), Err)
    }
}

/// # Safety
///
/// The addresses are those of functions like the `CALLS`, and `page` is the caller's.
unsafe fn first_unheard(functions: [usize; CALLS.len()], page: Addr) -> Option<usize> {
    let [mmap, munmap, mremap, madvise, shmat] = functions;
    let odd = page.wrapping_byte_add(1);
    HEARD.store(0, Relaxed);
    TESTER.store(this_thread(), Relaxed);
    // SAFETY: the caller's promise. The advice is harmless, and the kernel rejects the other calls.
    unsafe {
        type Mmap = unsafe extern "C" fn(Addr, usize, c_int, c_int, c_int, libc::off_t) -> Addr;
        type Mremap = unsafe extern "C" fn(Addr, usize, usize, c_int, ...) -> Addr;
        type Madvise = unsafe extern "C" fn(Addr, usize, c_int) -> c_int;
        type Shmat = unsafe extern "C" fn(c_int, Addr, c_int) -> Addr;
        transmute::<usize, Mmap>(mmap)(null_mut(), 0, 0, libc::MAP_ANONYMOUS, -1, 0);
        transmute::<usize, unsafe extern "C" fn(Addr, usize) -> c_int>(munmap)(odd, 1);
        transmute::<usize, Mremap>(mremap)(odd, 1, 1, 0);
        transmute::<usize, Madvise>(madvise)(page, 1, libc::MADV_NORMAL);
        transmute::<usize, Shmat>(shmat)(-1, null_mut(), 0);
    }
    TESTER.store(0, Relaxed);
    CALLS.iter().position(|(call, _)| HEARD.load(Relaxed) & call == 0)
}
