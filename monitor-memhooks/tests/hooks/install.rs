//! Installing while other threads run the code that is being patched.

use crate::recorder::assert_discard_is_heard;
use monitor_memhooks::MONITOR;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use testkit::{Pages, isolated};

/// `HOOKS_TEST_PROCESSES` lowers the count, for an emulator.
fn processes() -> usize {
    std::env::var("HOOKS_TEST_PROCESSES").map_or(200, |count| count.parse().unwrap())
}

#[test]
fn hooks_install_beside_unmapping_threads_in_200_processes() {
    for _ in 0..processes() {
        isolated(|| {
            let (running, done) = (Barrier::new(3), AtomicBool::new(false));
            thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| {
                        running.wait();
                        while !done.load(Relaxed) {
                            Pages::new(1).discard(0, 1);
                        }
                    });
                }
                running.wait();
                let started = MONITOR.start();
                done.store(true, Relaxed);
                started.unwrap();
            });
            assert_discard_is_heard();
        });
    }
}

#[test]
fn threads_that_start_together_hook_each_site_once() {
    isolated(|| {
        let ready = Barrier::new(4);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    ready.wait();
                    MONITOR.start().unwrap();
                });
            }
        });
        assert_discard_is_heard();
    });
}

#[test]
fn a_child_forked_during_the_installation_can_start() {
    for _ in 0..processes().div_ceil(40) {
        isolated(|| {
            let starting = thread::spawn(|| MONITOR.start().unwrap());
            let mut children = Vec::new();
            while children.is_empty() || !starting.is_finished() && children.len() < 20 {
                match unsafe { libc::fork() } {
                    0 => unsafe { libc::_exit(MONITOR.start().is_err().into()) },
                    child => children.push(child),
                }
                thread::sleep(std::time::Duration::from_millis(1));
            }
            starting.join().unwrap();
            for child in children {
                let mut status = -1;
                assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
            }
        });
    }
}

#[test]
fn starting_is_no_cancellation_point() {
    const PTHREAD_CANCEL_DISABLE: libc::c_int = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: libc::c_int, old: *mut libc::c_int) -> libc::c_int;
    }
    isolated(|| {
        let start = || unsafe {
            assert_eq!(libc::pthread_cancel(libc::pthread_self()), 0);
            let started = MONITOR.start();
            pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut 0);
            started
        };
        thread::spawn(start).join().unwrap().unwrap();
    });
}

#[test]
fn no_code_is_left_writable_or_loses_its_file() {
    crate::hooked(|| {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("rwx"), "{maps}");
        let holds_munmap = |line: &&str| {
            let mut bounds = line.split(['-', ' ']).map(|text| usize::from_str_radix(text, 16));
            let (start, end) = (bounds.next().unwrap().unwrap(), bounds.next().unwrap().unwrap());
            (start..end).contains(&(libc::munmap as *const () as usize))
        };
        assert!(maps.lines().find(holds_munmap).unwrap().contains('/'), "{maps}");
    });
}

/// gperftools' leak checker aborts if the loader's code is no longer one mapping.
#[test]
#[cfg(not(target_feature = "crt-static"))]
fn the_code_of_libc_and_the_loader_is_not_split() {
    let pieces = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_theirs = |line: &&str| line.contains("/libc") || line.contains("/ld");
        maps.lines().filter(|line| line.contains(" r-xp ")).filter(is_theirs).count()
    };
    isolated(|| {
        let before = pieces();
        MONITOR.start().unwrap();
        assert_eq!((pieces(), before >= 2), (before, true));
    });
}

/// `cargo xtask platforms` says what it means to run on.
#[test]
fn this_is_the_platform_that_was_asked_for() {
    let size = testkit::page_size().to_string();
    assert_eq!(std::env::var("HOOKS_TEST_PAGE_SIZE").unwrap_or(size.clone()), size);
    if let Ok(wanted) = std::env::var("HOOKS_TEST_GLIBC") {
        let version = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
        assert_eq!(version.to_str().unwrap(), wanted);
    }
}
