//! The trait through which the cache pins memory.

use crate::location::Origin;
use crate::{Access, Location};
use monitor_core::internal::heap;
use monitor_core::{AddrRange, DmaBuf, Refusal};
use std::borrow::Cow;
use std::{error, fmt, io};

/// Makes and undoes registrations.
///
/// The methods are called from any thread, several at once, never on the event path and never
/// under a lock of the cache. They may allocate, unmap and call the cache. A panic is caught.
///
/// A call to any cache in the process may deregister, so do not call one while holding a lock
/// that `deregister` takes.
pub trait Registrar: Send + Sync + 'static {
    /// What the transport needs in order to use a registration. Up to two words are stored
    /// beside the entry's range; a larger key is boxed.
    type Key: Send + Sync + 'static;

    /// Registers `request.range()`. On failure nothing may stay pinned.
    fn register(&self, request: &Request) -> Result<Self::Key, RegistrarError>;

    /// Undoes a registration that no handle holds. It is not tried again after a failure.
    fn deregister(&self, key: Self::Key) -> Result<(), RegistrarError>;

    /// Says, once and before `deregister`, that a cached registration will serve no new request.
    /// Handles may still hold it. This is the moment to tell peers who have its remote key.
    fn retired(&self, _key: &Self::Key, _request: &Request) {}
}

/// What a registrar is asked to register.
#[derive(Clone, Copy)]
pub struct Request {
    pub(crate) range: AddrRange,
    pub(crate) access: Access,
    pub(crate) origin: Origin,
}

impl Request {
    /// A request for host memory, for calling a registrar without a cache.
    pub fn new(range: AddrRange, access: Access) -> Self {
        Self { range, access, origin: Origin::default() }
    }

    /// The bytes: whole pages for a cached registration, cut to the allocation on a device, and
    /// exactly the caller's for one that is known to be uncached.
    pub fn range(&self) -> AddrRange {
        self.range
    }

    /// The rights, as the caller gave them.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The kind of memory, and its device.
    pub fn location(&self) -> Location {
        self.origin.location()
    }

    /// Exports the range as a dma-buf. Only device memory can be exported.
    pub fn export_dmabuf(&self) -> Result<DmaBuf, Refusal> {
        let (monitor, allocation) =
            self.origin.device().ok_or(Refusal::new("host memory has no dma-buf"))?;
        monitor.export(allocation, self.range)
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("range", &self.range)
            .field("access", &self.access)
            .field("location", &self.location())
            .finish()
    }
}

/// A registrar's failure. Its `errno` tells the cache what to do:
///
/// | `errno` | the cache |
/// |---|---|
/// | `ENOMEM`, `EAGAIN` | evicts and retries, then names the lock limit if one binds |
/// | `ENOSPC`, `ENOBUFS`, `EDQUOT` | evicts and retries, then says that the registrar is full |
/// | `EFAULT`, `EACCES` | looks whether the range is unmapped or protected |
/// | any other | passes it on |
#[derive(Clone, Debug)]
pub struct RegistrarError {
    pub(crate) errno: Option<i32>,
    pub(crate) message: Cow<'static, str>,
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
