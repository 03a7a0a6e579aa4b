//! The hooks change nothing that a caller can see.

use crate::recorder::events_of;
use crate::{hooked, range_of};
use libc::{c_int, c_void};
use monitor_core::{Event, InlineSubscriber, subscribe_inline};
use monitor_memhooks::MONITOR;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use testkit::{Pages, isolated, page_size};

/// The result and `errno` of good and bad calls. A good call must leave `errno` as it was.
fn outcomes(pages: &Pages) -> Vec<(isize, c_int)> {
    let (at, len) = (pages.addr as *mut c_void, page_size());
    let odd = at.wrapping_byte_add(1);
    let fixed = libc::MAP_FIXED | libc::MAP_PRIVATE;
    let process = unsafe { libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0) };
    let advise = |vector: usize, count: usize| unsafe {
        libc::syscall(libc::SYS_process_madvise, process, vector, count, libc::MADV_DONTNEED, 0)
    };
    let calls: [&dyn Fn() -> isize; _] = unsafe {
        [
            &|| libc::munmap(odd, len) as _,
            &|| libc::munmap(at, usize::MAX) as _,
            &|| libc::madvise(at, len, libc::MADV_DONTNEED) as _,
            &|| libc::madvise(odd, usize::MAX, libc::MADV_DONTNEED) as _,
            &|| libc::mmap(at, len, libc::PROT_READ, fixed | libc::MAP_ANONYMOUS, -1, 0) as _,
            &|| libc::mmap(at, len, libc::PROT_READ | libc::PROT_EXEC, fixed, 999, 0) as _,
            &|| libc::mremap(odd, usize::MAX, usize::MAX, libc::MREMAP_MAYMOVE) as _,
            &|| libc::mprotect(odd, len, libc::PROT_READ) as _,
            &|| libc::shmat(-1, at, libc::SHM_REMAP) as _,
            &|| libc::shmdt(odd) as _,
            &|| advise(8, 1) as _,
            &|| advise(usize::MAX, 1024) as _,
            &|| advise(pages.addr, usize::MAX) as _,
            &|| libc::syscall(libc::SYS_munmap, odd, len) as _,
            &|| libc::syscall(libc::SYS_getpid) as _,
            &|| libc::syscall(libc::SYS_close, -1) as _,
            &|| libc::syscall(511) as _,
            &|| libc::syscall(100_000) as _,
            &|| libc::syscall(-1) as _,
        ]
    };
    let observe = |call: &dyn Fn() -> isize| unsafe {
        *libc::__errno_location() = 4242;
        (call(), *libc::__errno_location())
    };
    calls.map(observe).into()
}

#[test]
fn results_and_errno_are_those_without_hooks() {
    isolated(|| {
        let pages = Pages::new(1);
        let unhooked = outcomes(&pages);
        assert_eq!((unhooked[0], unhooked[2]), ((-1, libc::EINVAL), (0, 4242)));
        MONITOR.start().unwrap();
        events_of(|| assert_eq!(outcomes(&pages), unhooked));
    });
}

#[test]
fn mremap_gets_all_five_arguments() {
    hooked(|| unsafe {
        let (from, to) = (std::mem::ManuallyDrop::new(Pages::new(1)), Pages::new(2));
        (from.addr as *mut u8).write(7);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        assert_eq!(
            libc::mremap(from.addr as _, from.len, to.len, flags, to.addr) as usize,
            to.addr
        );
        assert_eq!((to.addr as *const u8).read(), 7);
    });
}

/// The kernel's own frame is measured by an empty handler, and taken off.
#[test]
fn a_signal_handler_needs_little_more_stack() {
    static TARGET: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handler(_: c_int) {
        let at = TARGET.load(SeqCst) as *mut c_void;
        if !at.is_null() {
            unsafe { libc::madvise(at, page_size(), libc::MADV_DONTNEED) };
        }
    }
    hooked(|| unsafe {
        let (stack, page) = (Pages::new(64), Pages::new(1));
        let depth = || {
            let bytes = std::ptr::slice_from_raw_parts_mut(stack.addr as *mut u8, stack.len);
            (*bytes).fill(0xcc);
            libc::raise(libc::SIGUSR1);
            stack.len - (*bytes).iter().position(|byte| *byte != 0xcc).unwrap()
        };
        let alternate = libc::stack_t { ss_sp: stack.addr as _, ss_flags: 0, ss_size: stack.len };
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as *const () as usize, libc::SA_ONSTACK);
        assert_eq!(libc::sigaltstack(&alternate, null_mut()), 0);
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, null_mut()), 0);
        let (idle, mut busy) = (depth(), 0);
        TARGET.store(page.addr, SeqCst);
        assert_eq!(events_of(|| busy = depth()).len(), 1);
        let limit = if cfg!(debug_assertions) { 6144 } else { 2048 };
        // A static libc cannot be told from the program's code, so the wide vector registers are saved.
        let limit = limit + if cfg!(target_feature = "crt-static") { 3072 } else { 0 };
        assert!(busy - idle < limit, "{} bytes", busy - idle);
    });
}

/// Cancellation, exceptions from signal handlers and profilers all rest on this.
#[test]
fn the_stack_can_be_unwound_through_a_hook() {
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            step: extern "C" fn(*mut c_void, &Seek) -> c_int,
            seek: &Seek,
        ) -> c_int;
        fn _Unwind_GetRegionStart(context: *mut c_void) -> usize;
    }
    #[repr(C)]
    struct Seek(usize, AtomicUsize);
    extern "C" fn step(context: *mut c_void, seek: &Seek) -> c_int {
        seek.1.fetch_add((unsafe { _Unwind_GetRegionStart(context) } == seek.0).into(), SeqCst);
        0
    }
    unsafe impl InlineSubscriber for Seek {
        fn on_event(&self, _: Event) {
            unsafe { _Unwind_Backtrace(step, self) };
        }
    }
    #[inline(never)]
    fn caller(pages: &Pages) {
        pages.discard(0, 1);
        let advice = libc::MADV_DONTNEED as usize;
        assert_eq!(unsafe { libc::syscall(libc::SYS_madvise, pages.addr, pages.len, advice) }, 0);
    }
    hooked(|| {
        let pages = Pages::new(1);
        let seek = Arc::new(Seek(caller as *const () as usize, 0.into()));
        let _subscription = subscribe_inline(range_of(&pages), seek.clone()).unwrap();
        caller(&pages);
        assert_eq!(seek.1.load(SeqCst), 2);
    });
}

#[test]
fn a_fork_through_syscall_returns_twice() {
    hooked(|| unsafe {
        let child =
            libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0_usize, 0_usize, 0_usize);
        if child == 0 {
            libc::_exit(42);
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child as _, &mut status, 0), child as _);
        assert_eq!(libc::WEXITSTATUS(status), 42);
    });
}

#[test]
fn starting_leaves_the_allocators_thresholds_alone() {
    isolated(|| {
        MONITOR.start().unwrap();
        let mapped_blocks = || unsafe { libc::mallinfo() }.hblks;
        let before = mapped_blocks();
        let _block = std::hint::black_box(Vec::<u8>::with_capacity(1 << 19));
        assert_eq!(mapped_blocks(), before + 1);
    });
}
