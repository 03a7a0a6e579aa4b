//! Telling ThreadSanitizer what it cannot see, in a program that is built with it.
//!
//! The library is not instrumented, so the sanitizer sees none of its atomics and would take the
//! program's data for unordered wherever the library does the ordering. Each such promise of the
//! header is therefore an [`Order`]. The sanitizer does see our calls to `malloc`, `memcpy` and the
//! like, so those are [`Hidden`]. Without the sanitizer each of these costs one load and a branch.

use mrcache_process::ThreadKey;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{dangling_mut, null, null_mut};
use std::sync::atomic::AtomicU64;

/// The sanitizer's functions. The linker leaves each null if the program does not have it.
#[repr(C)]
struct Runtime {
    acquire: Option<unsafe extern "C" fn(*mut u64)>,
    release: Option<unsafe extern "C" fn(*mut u64)>,
    /// These two take a file and a line, and cover reads as well as writes.
    begin_ignoring: Option<unsafe extern "C" fn(*const c_char, c_int)>,
    end_ignoring: Option<unsafe extern "C" fn(*const c_char, c_int)>,
}

// Stable Rust has no weak references, so the table is written in assembly.
std::arch::global_asm!(
    ".pushsection .data.rel.ro.mrcache_sanitizer, \"aw\"",
    ".weak __tsan_acquire, __tsan_release, AnnotateIgnoreWritesBegin, AnnotateIgnoreWritesEnd",
    ".globl MRCACHE_SANITIZER",
    ".hidden MRCACHE_SANITIZER",
    ".balign 8",
    "MRCACHE_SANITIZER:",
    ".8byte __tsan_acquire, __tsan_release, AnnotateIgnoreWritesBegin, AnnotateIgnoreWritesEnd",
    ".popsection",
);

unsafe extern "C" {
    /// cbindgen:ignore
    safe static MRCACHE_SANITIZER: Runtime;
}

#[inline(always)]
pub(crate) fn is_present() -> bool {
    MRCACHE_SANITIZER.acquire.is_some()
}

/// One of the header's promises of order. What a thread has done before it announces the order
/// comes before what any thread does after it observes it.
pub(crate) struct Order(AtomicU64);

impl Order {
    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Marks the earlier moment.
    #[inline(always)]
    pub(crate) fn announce(&self) {
        // SAFETY: the sanitizer only uses the address as a name.
        MRCACHE_SANITIZER.release.inspect(|release| unsafe { release(self.0.as_ptr()) });
    }

    /// Marks the later moment.
    #[inline(always)]
    pub(crate) fn observe(&self) {
        // SAFETY: as above.
        MRCACHE_SANITIZER.acquire.inspect(|acquire| unsafe { acquire(self.0.as_ptr()) });
    }
}

/// An [`Order`] for each key of a registration. Keys may share one, which can only hide a race.
pub(crate) struct OrderByKey([Order; 509]);

impl OrderByKey {
    pub(crate) const fn new() -> Self {
        Self([const { Order::new() }; _])
    }

    #[inline(always)]
    pub(crate) fn announce(&self, key: impl FnOnce() -> *mut c_void) {
        if is_present() {
            self.with(key(), Order::announce);
        }
    }

    #[inline(always)]
    pub(crate) fn observe(&self, key: *mut c_void) {
        if is_present() {
            self.with(key, Order::observe);
        }
    }

    #[cold]
    #[inline(never)]
    fn with(&self, key: *mut c_void, mark: fn(&Order)) {
        mark(&self.0[key.addr() % self.0.len()]);
    }
}

/// While it lives, the sanitizer ignores the calling thread's accesses, or else is made to see them.
/// It holds how things were before, if there is a sanitizer.
pub(crate) struct Hidden(Option<bool>);

impl Hidden {
    /// For the library's own work.
    #[inline(always)]
    pub(crate) fn yes() -> Self {
        Self(is_present().then(|| hide(true)))
    }

    /// For a callback of the program's.
    #[inline(always)]
    pub(crate) fn no() -> Self {
        Self(is_present().then(|| hide(false)))
    }
}

impl Drop for Hidden {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.map(hide);
    }
}

/// Returns whether the thread's accesses were hidden before.
#[cold]
#[inline(never)]
fn hide(wanted: bool) -> bool {
    static IS_HIDDEN: ThreadKey = ThreadKey::new(None);
    let Runtime { begin_ignoring, end_ignoring, .. } = MRCACHE_SANITIZER;
    let was_hidden = !IS_HIDDEN.get().is_null();
    let (flag, change) =
        if wanted { (dangling_mut(), begin_ignoring) } else { (null_mut(), end_ignoring) };
    // SAFETY: the key has no destructor, and it keeps each end paired with a beginning.
    unsafe {
        if was_hidden != wanted && IS_HIDDEN.set(flag) {
            change.inspect(|change| change(null(), 0));
        }
    }
    was_hidden
}

/// Calls a function of the program's.
pub(crate) fn call_program<T>(callback: impl FnOnce() -> T) -> T {
    let _visible = Hidden::no();
    callback()
}
