//! The registrar's own ring, which runs one operation at a time.

use crate::explain;
use io_uring::{IoUring, squeue};
use mrcache::RegistrarError;
use mrcache::monitor::support::make_harmless_ring;
use mrcache_process::{lock, nap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::Duration;

pub(crate) struct OwnRing {
    ring: IoUring,
    /// The lock is held while the queues are in use. The value turns false once a failed
    /// operation has been left in them.
    usable: Mutex<bool>,
}

impl OwnRing {
    pub(crate) fn new() -> Result<Self, RegistrarError> {
        let ring = make_harmless_ring(|| IoUring::builder().dontfork().build(1))
            .map_err(explain::setup)?;
        Ok(Self { ring, usable: Mutex::new(true) })
    }

    /// Runs an operation to its end, and returns its count of bytes.
    ///
    /// # Safety
    /// The kernel may do to the memory whatever the operation says.
    pub(crate) unsafe fn run(&self, operation: &squeue::Entry) -> Result<usize, RegistrarError> {
        let mut usable = lock(&self.usable);
        // SAFETY: the lock makes this the queue's only user; the caller vouches for the entry.
        if !*usable || unsafe { self.ring.submission_shared().push(operation) }.is_err() {
            let why = "the ring is unusable, as an earlier submission failed";
            return Err(RegistrarError::new(libc::EIO, why));
        }
        loop {
            let waited = self.ring.submit_and_wait(1);
            // SAFETY: the lock makes this the queue's only user.
            if let Some(completion) = unsafe { self.ring.completion_shared() }.next() {
                let result = completion.result();
                return result
                    .try_into()
                    .map_err(|_| RegistrarError::new(-result, "the transfer failed"));
            }
            let Err(error) = waited else { continue };
            // SAFETY: as above.
            let is_submitted = unsafe { self.ring.submission_shared() }.is_empty();
            match error.raw_os_error() {
                Some(libc::EINTR) => {}
                // Once the kernel has the operation, the memory is in use until it completes.
                errno if is_submitted || errno == Some(libc::EAGAIN) => {
                    nap(Duration::from_millis(1))
                }
                _ => {
                    *usable = false;
                    return Err(explain::because("io_uring_enter", error));
                }
            }
        }
    }
}

impl AsFd for OwnRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
