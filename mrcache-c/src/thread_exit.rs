//! Destructors of thread-local values, for the library's own copy of `std`.
//!
//! `std` hands them to glibc, which aborts the process if its `calloc` fails. This takes the
//! place of glibc's function inside the library, and keeps the list on the library's heap.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

// The rest of the process keeps glibc's.
std::arch::global_asm!(".hidden __cxa_thread_atexit_impl");

struct Destructor {
    run: unsafe extern "C" fn(*mut c_void),
    value: *mut c_void,
    next: *mut Destructor,
}

extern "C" fn run_all(list: *mut c_void) {
    let mut next = list.cast::<Destructor>();
    while !next.is_null() {
        // SAFETY: a list of boxes that only this thread had, whose values live until it ends.
        unsafe {
            let destructor = Box::from_raw(next);
            (destructor.run)(destructor.value);
            next = destructor.next;
        }
    }
}

/// The key under which each thread has its list.
fn key() -> Option<libc::pthread_key_t> {
    const NONE: u32 = u32::MAX;
    static KEY: AtomicU32 = AtomicU32::new(NONE);
    let mut fresh = NONE;
    // SAFETY: the library stays loaded, and a key that loses the race was never used.
    unsafe {
        if KEY.load(Acquire) == NONE
            && libc::pthread_key_create(&mut fresh, Some(run_all)) == 0
            && KEY.compare_exchange(NONE, fresh, AcqRel, Acquire).is_err()
        {
            libc::pthread_key_delete(fresh);
        }
    }
    Some(KEY.load(Acquire)).filter(|key| *key != NONE)
}

/// If it fails, the value is never dropped, which is safe.
/// cbindgen:ignore
#[unsafe(no_mangle)]
unsafe extern "C" fn __cxa_thread_atexit_impl(
    run: unsafe extern "C" fn(*mut c_void),
    value: *mut c_void,
    _library: *mut c_void,
) -> c_int {
    monitor_core::internal::keep_library_loaded().ok();
    let Some(key) = key() else { return -1 };
    let destructor = Box::into_raw(Box::new(Destructor { run, value, next: null_mut() }));
    // SAFETY: the key exists, and the box is ours unless the key takes it.
    unsafe {
        (*destructor).next = libc::pthread_getspecific(key).cast();
        if libc::pthread_setspecific(key, destructor.cast()) != 0 {
            drop(Box::from_raw(destructor));
            return -1;
        }
    }
    0
}
