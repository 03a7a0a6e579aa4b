//! Telling the rings of io_uring that can give advice from those that never will.
//!
//! The kernel carries out `IORING_OP_MADVISE` with no system call that a hook could hear, so any
//! ring is a blind spot of the hooks. The exception is a ring that a registrar makes for its own
//! use. Such a ring carries a mark in the kernel, which every copy of this library can read.

use crate::fork::Turns;
use crate::os::caller::this_thread;
use crate::os::descriptors::{for_each_descriptor, status_of};
use crate::os::heap;
use crate::os::maps::for_each_mapping;
use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How `/proc` names a ring, among both the descriptors and the mappings.
const NAME: &[u8] = b"anon_inode:[io_uring]";
/// The mark is the signal that the file would send for asynchronous input, which a ring never has.
const MARK: libc::c_int = libc::SIGSTKFLT;
const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;

/// Keeps the search for rings away from one that has not got its mark yet.
static TURNS: Turns = Turns::new();
/// The thread that is inside [`make_harmless_ring`], or 0.
static MAKER: AtomicUsize = AtomicUsize::new(0);

/// Runs `make`, which sets up one ring. The caller promises never to submit advice to that ring.
pub fn make_harmless_ring<R: AsRawFd, E>(make: impl FnOnce() -> Result<R, E>) -> Result<R, E> {
    TURNS.take(|| {
        MAKER.store(this_thread(), Relaxed);
        let made = catch_unwind(AssertUnwindSafe(make));
        MAKER.store(0, Relaxed);
        let made = made.unwrap_or_else(|panic| resume_unwind(panic));
        // SAFETY: the command takes a number. If it fails, the ring only counts as any other does.
        made.inspect(|ring| _ = unsafe { libc::fcntl(ring.as_raw_fd(), F_SETSIG, MARK) })
    })
}

/// Whether the calling thread is inside [`make_harmless_ring`]. It is safe on the event path.
pub fn is_making_harmless_ring() -> bool {
    MAKER.load(Relaxed) == this_thread()
}

/// Whether the process has a ring that can give advice. The answer is `None` if the process has
/// more than `most` descriptors to look through.
///
/// No harmless ring is made between `prepare` and the answer, so that may
/// copy the table of descriptors.
pub fn has_advising_ring(most: usize, prepare: impl FnOnce()) -> io::Result<Option<bool>> {
    TURNS.take(|| {
        prepare();
        let (mut harmless, mut left, mut answer) = (Vec::new(), 0..most, Ok(Some(false)));
        for_each_descriptor(|fd, name| {
            // SAFETY: the command takes no argument.
            let mark = || unsafe { libc::fcntl(fd, F_GETSIG) };
            answer = match (left.next(), (name == NAME).then(mark)) {
                (None, _) => Ok(None),
                (_, Some(MARK)) => status_of(fd)
                    .map_or(Ok(()), |status| heap::push(&mut harmless, status.st_ino))
                    .map(|()| Some(false)),
                // The descriptor may have been closed since it was listed.
                (_, None | Some(-1)) => Ok(Some(false)),
                (_, Some(_)) => Ok(Some(true)),
            };
            if answer == Ok(Some(false)) { Continue(()) } else { Break(()) }
        })?;
        if answer == Ok(Some(false)) {
            // A ring that is registered with itself works on without a descriptor.
            for_each_mapping(|mapping| {
                if mapping.name == NAME && !harmless.contains(&mapping.inode) {
                    answer = Ok(Some(true));
                }
                Continue(())
            })?;
        }
        Ok(answer?)
    })
}
