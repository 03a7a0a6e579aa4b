//! Ways to replace the page behind an address.
//!
//! Where a call leaves a hole, an inline system call fills it, so that no hook hears the new mapping.

use crate::plugin;
use libc::{c_int, c_long, c_void};
use libloading::Library;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const PAGE: usize = 4096;
const WRITABLE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// A page, and what replaces it.
pub struct Case {
    pub addr: usize,
    pub change: Box<dyn FnOnce()>,
}

type Way = fn() -> Case;

/// A way's number in the docs is its position here, from 1.
pub const WAYS: [(&str, Way); 16] = [
    ("`munmap`", unmap),
    ("`free` of a large block", free),
    ("a shrinking `sbrk`", shrink_heap),
    ("`mmap` with `MAP_FIXED`", || on_page(|addr| _ = map(addr, PAGE, PRIVATE | libc::MAP_FIXED))),
    ("a shrinking `mremap`", shrink_mapping),
    ("`mremap` onto it", move_onto),
    ("`MADV_DONTNEED`", discard),
    ("`MADV_DONTNEED_LOCKED`", || on_page(|addr| advise(addr, libc::MADV_DONTNEED_LOCKED))),
    ("`MADV_REMOVE`", remove),
    ("`shmdt`", detach),
    ("`shmat` with `SHM_REMAP`", || on_page(|addr| attach(addr, libc::SHM_REMAP))),
    ("`syscall(SYS_munmap)`", || on_page(unmap_by_syscall)),
    ("`syscall(SYS_madvise)`", || on_page(discard_by_syscall)),
    ("`dlclose`", unload),
    ("an inline `munmap`, then libc's `mmap`", || on_page(unmap_inline_and_map)),
    ("an inline `madvise`", || on_page(discard_inline)),
];
pub const MOVE_ONTO: usize = 6;
/// The one way that goes past libc altogether.
pub const INLINE: usize = 16;

/// An address far from those that the kernel hands out, so that no other thread fills a hole.
fn unused() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x2000_0000_0000 + PAGE);
    NEXT.fetch_add(16 * PAGE, Relaxed)
}

fn case(addr: usize, change: impl FnOnce(usize) + 'static) -> Case {
    Case { addr, change: Box::new(move || change(addr)) }
}

fn on_page(change: fn(usize)) -> Case {
    case(map(unused(), PAGE, PRIVATE), change)
}

fn map(addr: usize, len: usize, flags: c_int) -> usize {
    assert_eq!(unsafe { libc::mmap(addr as _, len, WRITABLE, flags, -1, 0) } as usize, addr);
    addr
}

fn inline(number: c_long, [a, b, c, d]: [usize; 4]) -> usize {
    let result;
    unsafe {
        std::arch::asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b,
            in("rdx") c, in("r10") d, in("r8") -1_isize, in("r9") 0_usize, out("rcx") _, out("r11") _);
    }
    result
}

fn refill(addr: usize) {
    assert_eq!(inline(libc::SYS_mmap, [addr, PAGE, WRITABLE as usize, PRIVATE as usize]), addr);
}

fn advise(addr: usize, advice: c_int) {
    assert_eq!(unsafe { libc::madvise(addr as _, PAGE, advice) }, 0);
}

pub fn unmap() -> Case {
    on_page(|addr| {
        assert_eq!(unsafe { libc::munmap(addr as _, PAGE) }, 0);
        refill(addr);
    })
}

pub fn discard() -> Case {
    on_page(|addr| advise(addr, libc::MADV_DONTNEED))
}

fn free() -> Case {
    let block = std::hint::black_box(unsafe { libc::malloc(128 << 20) });
    case((block as usize).next_multiple_of(PAGE), move |addr| {
        unsafe { libc::free(block) };
        refill(addr);
    })
}

/// The environment gives malloc enough spare room that it does not move the break meanwhile.
fn shrink_heap() -> Case {
    const GROWTH: isize = 2 * PAGE as isize;
    let bottom = unsafe { libc::sbrk(GROWTH) } as usize;
    case(bottom.next_multiple_of(PAGE), move |_| {
        let top = bottom + GROWTH as usize;
        assert_eq!(unsafe { libc::sbrk(-GROWTH) } as usize, top);
        assert_eq!(inline(libc::SYS_brk, [top, 0, 0, 0]), top);
    })
}

fn shrink_mapping() -> Case {
    let start = map(unused(), 2 * PAGE, PRIVATE);
    case(start + PAGE, move |addr| {
        assert_eq!(unsafe { libc::mremap(start as _, 2 * PAGE, PAGE, 0) } as usize, start);
        refill(addr);
    })
}

fn move_onto() -> Case {
    on_page(|addr| {
        let (from, flags) =
            (map(unused(), PAGE, PRIVATE), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        assert_eq!(unsafe { libc::mremap(from as _, PAGE, PAGE, flags, addr) } as usize, addr);
    })
}

fn remove() -> Case {
    let addr = map(unused(), PAGE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    case(addr, |addr| advise(addr, libc::MADV_REMOVE))
}

fn attach(addr: usize, flags: c_int) {
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, PAGE, 0o600);
        let attached = libc::shmat(id, addr as *const c_void, flags);
        libc::shmctl(id, libc::IPC_RMID, null_mut());
        assert_eq!(attached as usize, addr);
    }
}

pub fn detach() -> Case {
    let addr = unused();
    attach(addr, 0);
    case(addr, |addr| {
        assert_eq!(unsafe { libc::shmdt(addr as _) }, 0);
        refill(addr);
    })
}

fn unmap_by_syscall(addr: usize) {
    assert_eq!(unsafe { libc::syscall(libc::SYS_munmap, addr, PAGE) }, 0);
    refill(addr);
}

fn discard_by_syscall(addr: usize) {
    assert_eq!(unsafe { libc::syscall(libc::SYS_madvise, addr, PAGE, libc::MADV_DONTNEED) }, 0);
}

fn unload() -> Case {
    let library = unsafe { Library::new(plugin::plain("buffer")) }.unwrap();
    let addr = *unsafe { library.get::<usize>(b"buffer") }.unwrap();
    case(addr, |addr| {
        library.close().unwrap();
        refill(addr);
    })
}

fn unmap_inline_and_map(addr: usize) {
    assert_eq!(inline(libc::SYS_munmap, [addr, PAGE, 0, 0]), 0);
    map(addr, PAGE, PRIVATE);
}

fn discard_inline(addr: usize) {
    assert_eq!(inline(libc::SYS_madvise, [addr, PAGE, libc::MADV_DONTNEED as usize, 0]), 0);
}

/// No hook hears this, because only code that is mapped from a file is patched.
pub fn discard_from_generated_code() -> Case {
    on_page(|addr| unsafe {
        // `mov eax, SYS_madvise`, `syscall` and `ret`.
        let code = [0xb8, libc::SYS_madvise as u8, 0, 0, 0, 0x0f, 0x05, 0xc3_u8];
        let page = map(unused(), PAGE, PRIVATE) as *mut c_void;
        page.cast::<[u8; 8]>().write(code);
        assert_eq!(libc::mprotect(page, PAGE, libc::PROT_READ | libc::PROT_EXEC), 0);
        let advise: extern "C" fn(usize, usize, c_int) -> c_long = std::mem::transmute(page);
        assert_eq!(advise(addr, PAGE, libc::MADV_DONTNEED), 0);
    })
}
