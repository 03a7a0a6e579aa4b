//! Why some code was not searched or patched.

use monitor_core::Refusal;
use mrcache_process::heap::NoMemory;
use std::io;

#[derive(Debug)]
pub(crate) enum Failure {
    /// The process has run out of memory or descriptors, which may pass.
    Shortage(Refusal),
    Lasting(Refusal),
}

impl From<NoMemory> for Failure {
    fn from(error: NoMemory) -> Self {
        Self::Shortage(error.into())
    }
}

impl Failure {
    pub(crate) fn of(error: &io::Error, why: Refusal) -> Self {
        if is_shortage(error) { Self::Shortage(why) } else { Self::Lasting(why) }
    }
}

impl From<Failure> for Refusal {
    fn from((Failure::Shortage(why) | Failure::Lasting(why)): Failure) -> Self {
        why
    }
}

/// Whether the process has run out of memory or descriptors, which may pass.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}
