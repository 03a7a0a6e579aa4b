//! Proving that a call to each wrapper is heard, whoever else has patched it.
//!
//! `brk` is not called: it stores the break in a variable of libc's, which would race with
//! `malloc` on other threads. Nor are the calls that sandboxes tend to kill for.

use crate::refusal::{because, failed};
use crate::sys::scratch::Scratch;
use crate::sys::wrappers::{Functions, Wrappers};
use libc::{c_int, c_long, c_void};
use monitor_core::{AddrRange, Event, InlineSubscriber, Refusal, page_size, subscribe_inline};
use mrcache_process::this_thread;
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

type Addr = *mut c_void;
type Mmap = unsafe extern "C" fn(Addr, usize, c_int, c_int, c_int, libc::off_t) -> Addr;
type Munmap = unsafe extern "C" fn(Addr, usize) -> c_int;
type Mremap = unsafe extern "C" fn(Addr, usize, usize, c_int, ...) -> Addr;
type Madvise = unsafe extern "C" fn(Addr, usize, c_int) -> c_int;
type Shmat = unsafe extern "C" fn(c_int, Addr, c_int) -> Addr;
type Shmdt = unsafe extern "C" fn(Addr) -> c_int;
type Syscall = unsafe extern "C" fn(c_long, ...) -> c_long;

/// Hears the events that the testing thread causes on one page.
struct Ear {
    thread: usize,
    heard: &'static AtomicBool,
}

// SAFETY: it only stores to an atomic.
unsafe impl InlineSubscriber for Ear {
    fn on_event(&self, event: Event) {
        if this_thread() == self.thread && event != Event::ANYTHING {
            self.heard.store(true, Relaxed);
        }
    }
}

pub(crate) fn run(wrappers: &Wrappers) -> Result<(), Refusal> {
    let cannot = |error| failed("cannot test the hooks", &error);
    // The middle page, so that a late notice about a neighbour cannot pass for ours.
    let scratch = Scratch::anonymous(3 * page_size()).map_err(cannot)?;
    let page = AddrRange::saturating(scratch.range().start() + page_size(), page_size());
    // SAFETY: the first page holds zeroes, and is unmapped only after the subscription has ended.
    // In a forked child that is never, whereas this thread's stack would be reused there.
    let heard = unsafe { AtomicBool::from_ptr(scratch.range().start() as *mut bool) };
    let ear = Ear { thread: this_thread(), heard };
    let _subscription = subscribe_inline(page, ear).map_err(cannot)?;
    probe(&wrappers.in_libc, page, heard)?;
    if wrappers.linked != wrappers.in_libc {
        probe(&wrappers.linked, page, heard)?;
    }
    Ok(())
}

fn probe(functions: &Functions, page: AddrRange, heard: &AtomicBool) -> Result<(), Refusal> {
    let expect = |name: &str, call: &dyn Fn()| {
        heard.store(false, Relaxed);
        call();
        heard.load(Relaxed).then_some(()).ok_or_else(|| {
            because(format_args!(
                "a call to {name} was not heard: another library has replaced it, \
                 or this libc's code is unknown"
            ))
        })
    };
    let (addr, len) = (page.start() as Addr, page.len());
    let fixed = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: each address is that of the C function with this type. The page is ours, and stays
    // mapped, as another thread could be given it otherwise: the calls that would unmap it have
    // an invalid argument, and are heard before the kernel turns them down.
    unsafe {
        let mmap = transmute::<usize, Mmap>(functions.mmap);
        let munmap = transmute::<usize, Munmap>(functions.munmap);
        let mremap = transmute::<usize, Mremap>(functions.mremap);
        let madvise = transmute::<usize, Madvise>(functions.madvise);
        let shmat = transmute::<usize, Shmat>(functions.shmat);
        let shmdt = transmute::<usize, Shmdt>(functions.shmdt);
        let syscall = transmute::<usize, Syscall>(functions.syscall);
        let odd = addr.wrapping_byte_add(1);
        expect("mmap", &|| _ = mmap(addr, len, libc::PROT_NONE, fixed, -1, 0))?;
        expect("munmap", &|| _ = munmap(odd, 1))?;
        expect("mremap", &|| _ = mremap(odd, 1, 2 * len, libc::MREMAP_MAYMOVE))?;
        expect("madvise", &|| _ = madvise(addr, len, libc::MADV_DONTNEED))?;
        expect("shmat", &|| _ = shmat(-1, addr, libc::SHM_REMAP))?;
        expect("shmdt", &|| _ = shmdt(addr))?;
        expect("syscall", &|| _ = syscall(libc::SYS_munmap, odd, 1_usize))
    }
}
