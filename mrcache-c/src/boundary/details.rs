//! Where each thread keeps the details of its last failure.

use super::text::write_cut;
use mrcache_process::ThreadKey;
use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

struct Details {
    errno: c_int,
    rank: c_int,
    text: [c_char; 1024],
}

/// This holds the thread's details if they came from `calloc`, and frees them when the thread ends.
static OWN: ThreadKey = ThreadKey::new(Some(libc::free));
/// This holds them instead if they are one of the spares. A spare is never given back.
static LENT: ThreadKey = ThreadKey::new(None);

/// These are set aside because a thread's first failure may well be for lack of memory.
static mut SPARES: [Details; SPARE_COUNT] =
    [const { Details { errno: 0, rank: 0, text: [0; _] } }; _];
const SPARE_COUNT: usize = 16;
/// How often a spare has been asked for.
static SHORTAGES: AtomicUsize = AtomicUsize::new(0);

/// Whether some thread has had nowhere to keep a failure.
static LOST: AtomicBool = AtomicBool::new(false);

/// The calling thread's details, which no other thread has.
fn ours() -> Option<NonNull<Details>> {
    NonNull::new(OWN.get().cast()).or(NonNull::new(LENT.get().cast()))
}

/// The calling thread's details, which are made first if it has none.
fn made() -> Option<NonNull<Details>> {
    // SAFETY: zeroes are valid details, each key gets what it expects, and no two threads get
    // the same index.
    ours().or_else(|| unsafe {
        let fresh = libc::calloc(1, size_of::<Details>());
        if fresh.is_null() || !OWN.set(fresh) {
            libc::free(fresh);
            let index = Some(SHORTAGES.fetch_add(1, Relaxed)).filter(|it| *it < SPARE_COUNT)?;
            LENT.set((&raw mut SPARES[index]).cast());
        }
        ours()
    })
}

fn read<T>(field: fn(&Details) -> T) -> Option<T> {
    // SAFETY: only this thread has the pointer, and it is not writing.
    ours().map(|details| field(unsafe { details.as_ref() }))
}

/// Replaces the details of the calling thread's last failure.
pub(super) fn keep(errno: Option<i32>, rank: Option<usize>, text: &dyn Display) {
    let Some(mut details) = made() else { return LOST.store(true, Relaxed) };
    // SAFETY: only this thread has the pointer, and `text` calls nothing that uses it.
    unsafe {
        let details = details.as_mut();
        (details.errno, details.rank) = (errno.unwrap_or(0), rank.map_or(-1, |it| it as c_int));
        write_cut(details.text.as_mut_ptr(), details.text.len(), text);
    }
}

/// The text of the calling thread's last failure, as a C string that is never null.
pub(super) fn text() -> *const c_char {
    let lost = c"(there was no memory to describe the failure)";
    read(|details| details.text.as_ptr())
        .unwrap_or(if LOST.load(Relaxed) { lost } else { c"" }.as_ptr())
}

/// The `errno` of the calling thread's last failure, or 0.
pub(super) fn errno() -> c_int {
    read(|details| details.errno).unwrap_or(0)
}

/// The rank that the calling thread's last failure is about, or -1.
pub(crate) fn rank() -> c_int {
    read(|details| details.rank).unwrap_or(-1)
}
