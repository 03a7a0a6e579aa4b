//! A pair of fences of which one side pays for both.
//!
//! `membarrier` makes every running thread of the process pass a full fence, at some point
//! between the call and its return. Where it is denied, both sides use a plain fence: entries are
//! then kept off the quick paths, and the others call [`careful`].
#![expect(unsafe_code, reason = "it makes a system call")]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, compiler_fence, fence};
use std::time::Duration;

const UNDECIDED: u8 = 0;
const ASYMMETRIC: u8 = 1;
/// `membarrier` has stopped working, and some light barrier may not have been a fence.
const SWITCHING: u8 = 2;
const SYMMETRIC: u8 = 3;

/// Read by many hits, so it shares its cache line with nothing.
#[repr(align(128))]
struct Mode(AtomicU8);

static MODE: Mode = Mode(AtomicU8::new(UNDECIDED));

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Chooses the kind of barrier. Comes before the first use of either.
pub(crate) fn choose() {
    if MODE.0.load(SeqCst) == UNDECIDED {
        let works = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
            && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
        let _ = MODE.0.compare_exchange(
            UNDECIDED,
            if works { ASYMMETRIC } else { SYMMETRIC },
            SeqCst,
            SeqCst,
        );
    }
}

#[inline]
pub(crate) fn is_asymmetric() -> bool {
    MODE.0.load(Relaxed) == ASYMMETRIC
}

#[inline]
pub(crate) fn light() {
    compiler_fence(SeqCst);
}

/// Follows a light barrier, and makes it a fence if need be.
#[inline]
pub(crate) fn careful() {
    if !is_asymmetric() {
        fence(SeqCst);
    }
}

/// `pairs_with_light` says that the other side may have left out [`careful`].
pub(crate) fn heavy(pairs_with_light: bool) {
    fence(SeqCst);
    let mode = MODE.0.load(SeqCst);
    if mode == SYMMETRIC && !pairs_with_light
        || mode == ASYMMETRIC && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
    {
        return;
    }
    // A seccomp filter has come since. A thread that passed no fence had already made its store,
    // and a processor does not keep one to itself for milliseconds.
    let _ = MODE.0.compare_exchange(ASYMMETRIC, SWITCHING, SeqCst, SeqCst);
    mrcache_process::nap(Duration::from_millis(5));
    MODE.0.store(SYMMETRIC, SeqCst);
}
