//! Turning a registrar's failure into an error that names the cause.

use super::{RegistrarError, Request};
use crate::limits::lock_limit;
use crate::terms::{Error, ErrorKind};
use monitor_core::internal::{for_each_mapping, heap, panic_message};
use std::borrow::Cow;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// How a call to a registrar has failed.
pub(crate) enum Failure {
    Error(RegistrarError),
    /// With the panic's message, if it had one.
    Panic(Cow<'static, str>),
}

impl From<RegistrarError> for Failure {
    fn from(error: RegistrarError) -> Self {
        Self::Error(error)
    }
}

impl Failure {
    /// Calls a registrar, and catches its panic.
    pub(crate) fn catch<T>(call: impl FnOnce() -> Result<T, RegistrarError>) -> Result<T, Self> {
        let outcome = catch_unwind(AssertUnwindSafe(call)).map_err(|payload| {
            Self::Panic(heap::text(panic_message(&*payload).unwrap_or_default()))
        });
        Ok(outcome??)
    }

    fn errno(&self) -> Option<i32> {
        match self {
            Self::Error(error) => error.errno(),
            Self::Panic(_) => None,
        }
    }

    fn is_exhaustion(&self) -> bool {
        matches!(
            self.errno(),
            Some(libc::ENOMEM | libc::EAGAIN | libc::ENOSPC | libc::ENOBUFS | libc::EDQUOT)
        )
    }

    /// The lock limit, if that is what the registrar may have run into.
    fn lock_limit(&self, request: &Request) -> Option<usize> {
        match self.errno()? {
            _ if request.origin().device().is_some() => None,
            libc::ENOMEM | libc::EAGAIN => lock_limit(),
            libc::EPERM => lock_limit().filter(|limit| *limit == 0),
            _ => None,
        }
    }

    /// Whether unpinning other memory might make the request succeed.
    pub(crate) fn wants_room(&self, request: &Request) -> bool {
        self.is_exhaustion()
            && self.lock_limit(request).is_none_or(|limit| request.range().len() <= limit)
    }

    /// The error for a failed registration.
    pub(crate) fn explain(self, request: &Request) -> Error {
        let lock_limit = self.lock_limit(request);
        let is_fault = matches!(self.errno(), Some(libc::EFAULT | libc::EACCES));
        let (kind, message) = if lock_limit.is_some() {
            (ErrorKind::LockLimit, "cannot be pinned within the RLIMIT_MEMLOCK")
        } else if self.is_exhaustion() {
            (ErrorKind::RegistrarFull, "the registrar is full, and no idle entry is left to evict")
        } else if let Some(cause) = is_fault.then(|| inspect(request)).flatten() {
            cause
        } else {
            (ErrorKind::RegistrarFailed, "cannot be registered")
        };
        self.into_error(kind, message).on(request.range()).under_lock_limit(lock_limit)
    }

    /// An error of the given kind, unless the failure is a panic or a fork.
    pub(crate) fn into_error(self, kind: ErrorKind, message: &'static str) -> Error {
        let errno = self.errno();
        let (kind, message, detail) = match self {
            Self::Panic(text) => (ErrorKind::RegistrarPanicked, "the registrar panicked", text),
            Self::Error(error) if errno.is_some() => (kind, message, error.into_message()),
            Self::Error(error) => (
                ErrorKind::Forked,
                "the registrar cannot be used in a forked child",
                error.into_message(),
            ),
        };
        Error::new(kind, message).caused_by(detail, errno)
    }
}

/// What is wrong with the mappings under a request for host memory, if anything.
fn inspect(request: &Request) -> Option<(ErrorKind, &'static str)> {
    if request.origin().device().is_some() {
        return None;
    }
    let (mut next, mut protected) = (request.range().start(), None);
    for_each_mapping(|mapping| {
        if next >= request.range().end() || mapping.range.start() > next {
            return ControlFlow::Break(());
        }
        if mapping.range.end() > next {
            next = mapping.range.end();
            if !mapping.readable && !mapping.writable {
                protected = Some("the memory is mapped with no access");
            } else if !mapping.writable && request.access().writes() {
                protected = Some("the memory is read-only; ask without write rights");
            }
        }
        ControlFlow::Continue(())
    })
    .ok()?;
    if next < request.range().end() {
        return Some((ErrorKind::Unmapped, "the range is not all mapped"));
    }
    protected.map(|message| (ErrorKind::Protected, message))
}
