//! What a registrar says when it fails.

use mrcache_process::heap;
use std::borrow::Cow;
use std::{error, fmt, io};

/// A registrar's failure. Its `errno` tells the cache what to do:
///
/// | `errno` | the cache |
/// |---|---|
/// | `ENOMEM`, `EAGAIN` | evicts, in other caches too, and retries, then names the lock limit if one binds |
/// | `ENOBUFS` | does the same, then says that the registrar is full: for a device that several share |
/// | `ENOSPC`, `EDQUOT` | evicts only its own entries and retries, then says that the registrar is full |
/// | `EFAULT`, `EACCES` | looks whether the range is unmapped or protected |
/// | `EFAULT` on CUDA memory that can be pinned | takes it for a full BAR1, evicts device memory and retries |
/// | any other | passes it on |
///
/// Before it gives up on a request that it has widened or rounded, it tries the caller's own bytes.
#[derive(Clone, Debug)]
pub struct RegistrarError {
    errno: Option<i32>,
    message: Cow<'static, str>,
}

impl RegistrarError {
    /// A failure with an `errno`, and a text, which may be empty, that says what failed.
    ///
    /// Either sign will do, as libibverbs and libfabric differ in it. Zero counts as `EIO`.
    pub fn new(errno: i32, message: impl Into<Cow<'static, str>>) -> Self {
        let errno = if errno == 0 { libc::EIO } else { errno.saturating_abs() };
        Self { errno: Some(errno), message: message.into() }
    }

    /// The registrar's device belongs to the process that this one was forked from.
    pub fn forked(message: impl Into<Cow<'static, str>>) -> Self {
        Self { errno: None, message: message.into() }
    }

    /// The positive `errno`; `None` for [`forked`](Self::forked).
    pub fn errno(&self) -> Option<i32> {
        self.errno
    }

    pub(super) fn into_message(self) -> Cow<'static, str> {
        self.message
    }
}

impl From<io::Error> for RegistrarError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Self::new(errno, ""),
            None if error.kind() == io::ErrorKind::OutOfMemory => {
                Self::new(libc::ENOMEM, heap::text(error))
            }
            None => Self::new(libc::EIO, heap::text(error)),
        }
    }
}

impl fmt::Display for RegistrarError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.message.is_empty() { "" } else { ": " };
        match self.errno {
            Some(errno) => {
                let cause = io::Error::from_raw_os_error(errno);
                write!(f, "{}{separator}{}", self.message, heap::shown(&cause))
            }
            None => write!(f, "{}{separator}the process has forked", self.message),
        }
    }
}

impl error::Error for RegistrarError {}
