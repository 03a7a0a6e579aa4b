//! Forks that run no handler. The kernel is made to give an old version, or else is left as it is.

use crate::recorder::events_of;
use monitor_core::Event;
use monitor_memhooks::MONITOR;
use std::ffi::{c_int, c_long, c_void};
use test_registrar::open;
use testkit::{Pages, isolated};

type Fork = fn() -> c_long;

/// Each makes a child that ends at once with status 7, and returns its id.
const FORKS: &[(&str, Fork)] = &[
    // It makes its call in `_Fork`, where glibc has that. Without a cache, no handler reports it.
    ("fork", || ending(unsafe { libc::fork() }.into())),
    #[cfg(not(target_arch = "aarch64"))]
    ("SYS_fork", || ending(unsafe { libc::syscall(libc::SYS_fork) })),
    ("SYS_clone", || ending(unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) })),
    ("SYS_clone3", || {
        let args = [0, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0];
        ending(unsafe { libc::syscall(libc::SYS_clone3, &args, size_of_val(&args)) })
    }),
    ("clone", || clone(0)),
];

fn ending(child: c_long) -> c_long {
    if child == 0 { unsafe { libc::_exit(7) } } else { child }
}

fn clone(flags: c_int) -> c_long {
    extern "C" fn body(_: *mut c_void) -> c_int {
        7
    }
    let stack = std::mem::ManuallyDrop::new(Pages::new(16));
    let top = (stack.addr + stack.len) as *mut c_void;
    unsafe { libc::clone(body, top, flags | libc::SIGCHLD, std::ptr::null_mut()) }.into()
}

fn retires_everything(start_child: impl FnOnce() -> c_long) -> bool {
    let (mut child, mut status) = (0, 0);
    let events = events_of(|| child = start_child() as libc::pid_t);
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 7 << 8));
    events.contains(&Event::ANYTHING)
}

fn check(is_old: bool) {
    MONITOR.start().unwrap();
    for &(name, fork) in FORKS {
        // A container's filter may refuse the call.
        let is_missing = name == "SYS_clone3"
            && unsafe { libc::syscall(libc::SYS_clone3, 0, 0) } == -1
            && std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOSYS);
        assert!(is_missing || retires_everything(fork) == is_old, "{name}");
    }
    assert!(!retires_everything(|| clone(libc::CLONE_VM | libc::CLONE_VFORK)));
    let events = events_of(|| std::thread::spawn(|| ()).join().unwrap());
    assert!(!events.contains(&Event::ANYTHING));
}

#[test]
fn before_linux_5_12_every_fork_is_an_event_on_everything_and_a_thread_is_none() {
    const UNAME26: libc::c_ulong = 0x2_0000;
    isolated(|| {
        assert_ne!(unsafe { libc::personality(UNAME26) }, -1);
        check(true);
    });
}

#[test]
fn on_a_later_kernel_no_fork_is_an_event() {
    isolated(|| check(mrcache_process::fork_moves_pinned_pages()));
}

/// Before glibc 2.36 a handler that added another would hang.
#[test]
fn a_fork_handler_may_open_a_cache() {
    extern "C" fn open_and_use() {
        let (cache, pages) = (open(""), Pages::new(1));
        let handle = cache.acquire_addr(pages.addr, 1, mrcache::Access::LOCAL_READ).unwrap();
        assert_eq!(handle.uncached(), None);
    }
    isolated(|| {
        let handler = Some(open_and_use as unsafe extern "C" fn());
        assert_eq!(unsafe { libc::pthread_atfork(handler, handler, handler) }, 0);
        let _cache = open("");
        testkit::in_fork(|| testkit::in_fork(|| ()));
    });
}
