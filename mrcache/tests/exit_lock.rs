//! glibc adds exit handlers under a lock that it does not reset in a forked child.
#![cfg(target_env = "gnu")]

mod recorder;

use recorder::{key, open, pages};
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use testkit::{eventually, in_fork, isolated};

/// The thread whose `calloc` for more exit handlers is held up, under that lock.
static SLOW_THREAD: AtomicUsize = AtomicUsize::new(0);
static HAS_THE_LOCK: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
unsafe extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
    unsafe extern "C" {
        fn __libc_calloc(count: usize, size: usize) -> *mut c_void;
    }
    const BLOCK_OF_HANDLERS: (usize, usize) = (1, 16 + 32 * 32);
    // SAFETY: the caller's promise.
    unsafe {
        if (count, size) == BLOCK_OF_HANDLERS
            && libc::pthread_self() as usize == SLOW_THREAD.load(SeqCst)
        {
            HAS_THE_LOCK.store(true, SeqCst);
            thread::sleep(Duration::from_millis(300));
        }
        __libc_calloc(count, size)
    }
}

/// Forks while another thread, which repeats `add_a_handler`, has the lock.
fn fork_beside(add_a_handler: fn(), child: impl FnOnce()) {
    thread::spawn(move || {
        // SAFETY: no preconditions.
        SLOW_THREAD.store(unsafe { libc::pthread_self() } as usize, SeqCst);
        while !HAS_THE_LOCK.load(SeqCst) {
            add_a_handler();
        }
    });
    eventually("the other thread has the lock", || HAS_THE_LOCK.load(SeqCst));
    in_fork(|| {
        // SAFETY: no preconditions. The signal ends a child that hangs.
        unsafe { libc::alarm(20) };
        child();
    });
}

#[test]
fn a_child_can_open_a_cache_though_another_thread_was_opening_one() {
    isolated(|| fork_beside(|| drop(open("")), || assert_eq!(key(&open("").0, pages(0, 1)), 1)));
}

#[test]
fn a_child_can_use_its_cache_though_the_program_was_adding_an_exit_handler() {
    extern "C" fn nothing() {}
    isolated(|| {
        let (cache, _) = open("");
        // SAFETY: the handler does nothing.
        let add_a_handler = || _ = unsafe { libc::atexit(nothing) };
        fork_beside(add_a_handler, || assert_eq!(key(&cache, pages(0, 1)), 1));
    });
}
