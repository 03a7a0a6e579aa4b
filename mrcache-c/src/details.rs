//! Where each thread keeps the details of its last failure.

use crate::thread_key::ThreadKey;
use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

pub(crate) struct Details {
    pub(crate) errno: c_int,
    pub(crate) rank: c_int,
    pub(crate) text: [c_char; 1024],
}

/// Null, or from `calloc`.
static OWN: ThreadKey = ThreadKey::new(Some(libc::free));
/// Null, or one of the spares, which is never given back.
static LENT: ThreadKey = ThreadKey::new(None);

/// A thread's first failure may well be for lack of memory.
static mut SPARES: [Details; SPARE_COUNT] =
    [const { Details { errno: 0, rank: 0, text: [0; _] } }; _];
const SPARE_COUNT: usize = 16;
/// How often a spare has been asked for.
static SHORTAGES: AtomicUsize = AtomicUsize::new(0);

/// Whether some thread has had nowhere to keep a failure.
static LOST: AtomicBool = AtomicBool::new(false);

impl Details {
    /// The calling thread's, which no other thread has.
    pub(crate) fn ours() -> Option<NonNull<Self>> {
        NonNull::new(OWN.get().cast()).or(NonNull::new(LENT.get().cast()))
    }

    /// As `ours`, and makes them if it can.
    pub(crate) fn made() -> Option<NonNull<Self>> {
        // SAFETY: zeroes are valid details, each key gets what it expects, and no two threads get
        // the same index.
        let made = Self::ours().or_else(|| unsafe {
            let fresh = libc::calloc(1, size_of::<Self>());
            if fresh.is_null() || !OWN.set(fresh) {
                libc::free(fresh);
                let index = Some(SHORTAGES.fetch_add(1, Relaxed)).filter(|it| *it < SPARE_COUNT)?;
                LENT.set((&raw mut SPARES[index]).cast());
            }
            Self::ours()
        });
        LOST.fetch_or(made.is_none(), Relaxed);
        made
    }

    /// Whether a thread that has none may have had a failure all the same.
    pub(crate) fn may_be_lost() -> bool {
        LOST.load(Relaxed)
    }
}
