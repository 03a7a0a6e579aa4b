//! Proving that UCX hears a call to each function. Every call is one that changes nothing.
//!
//! `brk` and `sbrk` are not called: under UCX both store the break, which would race with `malloc`
//! on other threads. UCX hooks them before `madvise`, and gives up at its first failure.

use crate::entries::Entries;
use crate::sys::{self, Arguments, Turn, Ucm};
use monitor_core::{Refusal, page_size};
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

type Addr = *mut c_void;

/// The calls that UCX has reported for one thread.
struct Heard {
    thread: usize,
    calls: AtomicI32,
}

unsafe extern "C" fn hear(call: c_int, _: *const Arguments, context: *const c_void) {
    // SAFETY: the context is the `Heard` of `run`, which outlives this handler.
    let (heard, thread) = unsafe { (&*context.cast::<Heard>(), libc::pthread_self() as usize) };
    if thread == heard.thread {
        heard.calls.fetch_or(call, Relaxed);
    }
}

pub(crate) fn run(ucm: &Ucm, entries: &Entries) -> Result<(), Refusal> {
    let [mmap, munmap, mremap, madvise, shmat, shmdt, ..] = entries.addresses();
    let linked: [*const (); 6] = [
        libc::mmap as _,
        libc::munmap as _,
        libc::mremap as _,
        libc::madvise as _,
        libc::shmat as _,
        libc::shmdt as _,
    ];
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the page is ours, and `heard` lives until the handler is removed.
    unsafe {
        // UCX's own caches hear these calls too, so they name a page that nobody has registered.
        let page = libc::mmap(null_mut(), page_size(), libc::PROT_NONE, flags, -1, 0);
        if page == libc::MAP_FAILED {
            let error = std::io::Error::last_os_error();
            return Err(Refusal::new(format!("cannot test UCX's hooks: {error}")));
        }
        let heard = Heard { thread: libc::pthread_self() as usize, calls: 0.into() };
        let context = (&raw const heard).cast();
        let outcome = ucm.add(Turn::Before, hear, context).and_then(|()| {
            probe([mmap, munmap, mremap, madvise, shmat, shmdt], page, &heard)?;
            probe(linked.map(|function| function as usize), page, &heard)
        });
        ucm.remove(hear, context);
        libc::munmap(page, page_size());
        outcome
    }
}

/// # Safety
///
/// The addresses are those of the functions that the pattern names, and `page` is the caller's.
unsafe fn probe(functions: [usize; 6], page: Addr, heard: &Heard) -> Result<(), Refusal> {
    let [mmap, munmap, mremap, madvise, shmat, shmdt] = functions;
    let odd = page.wrapping_byte_add(1);
    heard.calls.store(0, Relaxed);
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
        transmute::<usize, unsafe extern "C" fn(Addr) -> c_int>(shmdt)(odd);
    }
    let expected = [
        (sys::MMAP, "mmap"),
        (sys::MUNMAP, "munmap"),
        (sys::MREMAP, "mremap"),
        (sys::MADVISE, "madvise"),
        (sys::SHMAT, "shmat"),
        (sys::SHMDT, "shmdt"),
    ];
    match expected.into_iter().find(|(call, _)| heard.calls.load(Relaxed) & call == 0) {
        None => Ok(()),
        Some((_, name)) => Err(Refusal::new(format!(
            "UCX did not hear a call to {name}: another library has patched over its hooks, \
             or UCX_MEM_MMAP_HOOK_MODE is not `bistro`"
        ))),
    }
}
