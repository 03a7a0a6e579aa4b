//! Writing to a stream or file that belongs to the program, without ending it.

use std::fs::File;
use std::io::{self, Write};
use std::mem::{ManuallyDrop, zeroed};
use std::os::fd::{FromRawFd, RawFd};
use std::ptr::null_mut;

/// The signals that a failed `write` raises, each with the error that comes with it.
const SIGNALS: [(i32, i32); 2] = [(libc::SIGPIPE, libc::EPIPE), (libc::SIGXFSZ, libc::EFBIG)];

/// Writes all the bytes. A closed pipe, or a file at its size limit, gives an error and no signal.
/// It takes no lock and allocates nothing.
pub fn write_all(descriptor: RawFd, bytes: &[u8]) -> io::Result<()> {
    // SAFETY: the sets are this frame's, and the thread gets its mask back. The descriptor is only
    // borrowed, and if it is closed the write fails.
    unsafe {
        let (mut mask, mut pending) = (zeroed(), zeroed());
        libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(&SIGNALS.map(|it| it.0)), &mut mask);
        libc::sigpending(&mut pending);
        let outcome = ManuallyDrop::new(File::from_raw_fd(descriptor)).write_all(bytes);
        let errno = outcome.as_ref().err().and_then(io::Error::raw_os_error);
        for (signal, cause) in SIGNALS {
            // One that was pending before is the program's own.
            if errno == Some(cause) && libc::sigismember(&pending, signal) == 0 {
                libc::sigtimedwait(&set_of(&[signal]), null_mut(), &zeroed());
            }
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, null_mut());
        outcome
    }
}

fn set_of(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: a set of zeros is empty.
    unsafe {
        let mut set = zeroed();
        signals.iter().for_each(|signal| _ = libc::sigaddset(&mut set, *signal));
        set
    }
}
