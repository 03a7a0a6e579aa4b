//! What can go wrong. Making an error from a fixed text allocates nothing.

use monitor_core::AddrRange;
use mrcache_process::heap::{NoMemory, shown};
use std::borrow::Cow;
use std::{error, fmt, io};

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request has no bytes.
    ZeroLength,
    /// The request runs past the end of the address space.
    RangeWraps,
    /// The request starts at address zero.
    NullAddress,
    /// The registrar refused, and part of the range is not mapped.
    Unmapped,
    /// The memory is read-only or inaccessible, and the registrar refused; or a right to write was
    /// asked for an owned buffer that is shared.
    Protected,
    /// Pinning would exceed `RLIMIT_MEMLOCK`, even with every idle entry evicted.
    LockLimit,
    /// The registrar is out of memory or slots, even with every idle entry evicted.
    RegistrarFull,
    /// The registrar failed for another reason.
    RegistrarFailed,
    /// The registrar panicked.
    RegistrarPanicked,
    /// An option has an unknown key or a bad value.
    BadOption,
    /// A monitor that was asked for cannot start.
    MonitorUnavailable,
    /// The memory migrates between host and device, and the registrar does not declare that it can take it.
    ManagedMemory,
    /// The memory is not of the stated kind, its driver cannot answer, or its dma-buf is not open.
    Device,
    /// The registrar or the handle belongs to the process that this one was forked from.
    Forked,
    /// The registration is still there, because the cache, another handle or another thread has it.
    StillHeld,
    /// The system denied the cache memory or a thread.
    System,
    /// The request is longer than the largest registration that the registrar declares.
    TooLarge,
    /// The cache was closed before a request in the background had begun.
    Closed,
}

/// What failed, on which range, and what to do about it.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    range: Option<AddrRange>,
    /// What the registrar said.
    detail: Cow<'static, str>,
    errno: Option<i32>,
    lock_limit: Option<usize>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self {
            kind,
            message: message.into(),
            range: None,
            detail: "".into(),
            errno: None,
            lock_limit: None,
        }
    }

    pub(crate) fn system(message: &'static str, cause: &io::Error) -> Self {
        Self { errno: cause.raw_os_error(), ..Self::new(ErrorKind::System, message) }
    }

    pub(crate) fn no_memory(cause: NoMemory) -> Self {
        Self::system("the heap is exhausted", &cause.into())
    }

    pub(crate) fn of_monitors(error: mrcache_watch::Error) -> Self {
        let kind = match error.kind {
            mrcache_watch::ErrorKind::BadOption => ErrorKind::BadOption,
            mrcache_watch::ErrorKind::MonitorUnavailable => ErrorKind::MonitorUnavailable,
            mrcache_watch::ErrorKind::Device => ErrorKind::Device,
            mrcache_watch::ErrorKind::System => ErrorKind::System,
        };
        Self { range: error.range, errno: error.errno, ..Self::new(kind, error.message) }
    }

    pub(crate) fn on(self, range: AddrRange) -> Self {
        Self { range: Some(range), ..self }
    }

    /// Adds what the registrar said.
    pub(crate) fn caused_by(self, detail: Cow<'static, str>, errno: Option<i32>) -> Self {
        Self { detail, errno, ..self }
    }

    /// Adds the `RLIMIT_MEMLOCK` that the message ends on, if it does.
    pub(crate) fn under_lock_limit(self, lock_limit: Option<usize>) -> Self {
        Self { lock_limit, ..self }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The bytes concerned, if the error is about a valid range.
    pub fn range(&self) -> Option<AddrRange> {
        self.range
    }

    /// The `errno` that the registrar or the system gave, if any.
    pub fn errno(&self) -> Option<i32> {
        self.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(range) = self.range {
            write!(f, "{} bytes at {:#x}: ", range.len(), range.start())?;
        }
        f.write_str(&self.message)?;
        if let Some(limit) = self.lock_limit {
            write!(f, " of {limit} bytes; raise it with `ulimit -l`, or hold fewer handles")?;
        }
        if !self.detail.is_empty() {
            write!(f, ": {}", self.detail)?;
        }
        self.errno
            .map_or(Ok(()), |errno| write!(f, ": {}", shown(&io::Error::from_raw_os_error(errno))))
    }
}

impl error::Error for Error {}

/// The result has the nearest kind, and keeps this error inside for `get_ref` and `downcast`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let kind = match error.kind {
            ZeroLength | RangeWraps | NullAddress | Unmapped | BadOption | TooLarge => {
                io::ErrorKind::InvalidInput
            }
            Protected => io::ErrorKind::PermissionDenied,
            LockLimit | RegistrarFull => io::ErrorKind::OutOfMemory,
            MonitorUnavailable | ManagedMemory => io::ErrorKind::Unsupported,
            StillHeld => io::ErrorKind::ResourceBusy,
            _ => error.errno.map_or(io::ErrorKind::Other, |it| Self::from_raw_os_error(it).kind()),
        };
        Self::new(kind, error)
    }
}
