//! Keeping registered memory in a forked child where `ibv_fork_init` would needlessly drop it.
//!
//! After `ibv_fork_init`, which NCCL always calls, libibverbs marks each registered page
//! `MADV_DONTFORK`. A cache keeps pages registered long after the allocator has reused them, so a
//! child would find holes in its heap. A kernel that copies pinned pages on a fork needs no marks.
//! Before rdma-core 51 the library sets them even there, and we take them off again.

use crate::sys::{self, Library};
use mrcache::AddrRange;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Takes the needless marks off host memory that has just been registered.
pub(crate) fn keep_in_children(library: &Library, range: AddrRange) {
    const UNKNOWN: u8 = 2;
    // `ibv_fork_init` has no effect after the first registration, so the answer cannot change.
    static MARKS: AtomicU8 = AtomicU8::new(UNKNOWN);
    if MARKS.load(Relaxed) == UNKNOWN {
        MARKS.store(marks_needlessly(library).into(), Relaxed);
    }
    if MARKS.load(Relaxed) != 0 {
        let pages = range.to_pages();
        // SAFETY: the advice changes no contents. If it fails, the pages stay as they were marked.
        unsafe { libc::madvise(pages.start() as *mut c_void, pages.len(), libc::MADV_DOFORK) };
    }
}

/// `ibv_is_fork_initialized` answers "unneeded" whether or not the library marks. So we have it
/// mark an address that cannot be mapped, which fails only if it really calls `madvise`.
fn marks_needlessly(library: &Library) -> bool {
    const NEVER_MAPPED: usize = usize::MAX / 2 + 1;
    let (Some(status), Some(mark)) = (library.is_fork_initialized, library.dontfork_range) else {
        return false;
    };
    // SAFETY: neither call touches our memory, and a mark that fails leaves nothing to undo.
    unsafe { status() == sys::FORK_UNNEEDED && mark(NEVER_MAPPED as *mut c_void, 1) != 0 }
}
