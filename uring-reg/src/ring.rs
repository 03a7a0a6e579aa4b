//! The registrar's own ring, which runs one operation at a time.

use crate::explain;
use io_uring::{IoUring, squeue};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};

pub(crate) struct OwnRing {
    ring: IoUring,
    /// Held while the queues are in use. `false` once an operation has been left in them.
    usable: Mutex<bool>,
}

impl OwnRing {
    pub(crate) fn new() -> io::Result<Self> {
        let ring = IoUring::builder().dontfork().build(1).map_err(explain::setup)?;
        Ok(Self { ring, usable: Mutex::new(true) })
    }

    /// Runs an operation to its end, and returns its count of bytes.
    ///
    /// # Safety
    /// The kernel may do to the memory whatever the operation says.
    pub(crate) unsafe fn run(&self, operation: &squeue::Entry) -> io::Result<usize> {
        let mut usable = self.usable.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the lock makes this the queue's only user; the caller vouches for the entry.
        if !*usable || unsafe { self.ring.submission_shared().push(operation) }.is_err() {
            return Err(io::Error::other("the ring is unusable, as an earlier submission failed"));
        }
        loop {
            let waited = self.ring.submit_and_wait(1);
            // SAFETY: the lock makes this the queue's only user.
            if let Some(completion) = unsafe { self.ring.completion_shared() }.next() {
                let result = completion.result();
                return result.try_into().map_err(|_| io::Error::from_raw_os_error(-result));
            }
            if let Err(error) = waited
                && !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN))
            {
                *usable = false;
                return Err(error);
            }
        }
    }
}

impl AsFd for OwnRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
