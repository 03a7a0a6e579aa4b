//! A descriptor of ours that the program may close, or replace with another, at any time.

use mrcache_process::status_of;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

/// A descriptor, and the identity of the file that it was opened on.
pub(crate) struct Descriptor {
    fd: RawFd,
    file: (libc::dev_t, libc::ino_t),
}

impl Descriptor {
    /// Takes a descriptor, and moves it off the numbers of the standard streams.
    pub(crate) fn new(mut fd: OwnedFd) -> io::Result<Self> {
        if fd.as_raw_fd() <= libc::STDERR_FILENO {
            // SAFETY: the descriptor is open.
            let copy = unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 3) };
            if copy < 0 {
                return Err(io::Error::last_os_error());
            }
            // SAFETY: the copy is new, so nobody else owns it.
            fd = unsafe { OwnedFd::from_raw_fd(copy) };
        }
        let descriptor = Self { fd: fd.as_raw_fd(), file: file_of(fd.as_raw_fd())? };
        std::mem::forget(fd);
        Ok(descriptor)
    }

    pub(crate) fn raw(&self) -> RawFd {
        self.fd
    }

    /// Whether the number still stands for our file.
    pub(crate) fn is_ours(&self) -> bool {
        file_of(self.fd).is_ok_and(|file| file == self.file)
    }

    /// Closes it, unless the number is now someone else's. Safe in a fork handler.
    pub(crate) fn close(&self) {
        if self.is_ours() {
            // SAFETY: the descriptor is ours. Unlike libc's `close`, this is no cancellation point.
            unsafe { libc::syscall(libc::SYS_close, self.fd) };
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.close();
    }
}

fn file_of(fd: RawFd) -> io::Result<(libc::dev_t, libc::ino_t)> {
    status_of(fd).map(|status| (status.st_dev, status.st_ino))
}
