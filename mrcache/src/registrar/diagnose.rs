//! Turning a registrar's failure into an error that names the cause.

use super::{RegistrarError, Request};
use crate::terms::{Error, ErrorKind};
use monitor_core::MemoryKind;
use mrcache_process::lock_limit;
use mrcache_process::{for_each_mapping, heap, panic_message};
use std::borrow::Cow;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Set once any registrar has taken device memory, which shows that the machine has a route.
static HAS_DEVICE_ROUTE: AtomicBool = AtomicBool::new(false);

pub(crate) fn note_device_registration() {
    HAS_DEVICE_ROUTE.store(true, Relaxed);
}

/// What a registrar has run out of, and so which entries are worth evicting.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shortage {
    /// Something that only its own registrations use.
    Registrations,
    /// Something that other caches' registrations use too.
    Memory,
    /// The window through which a NIC reaches a GPU's memory, its BAR1.
    DeviceWindow,
}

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
    fn lock_limit(&self, is_locked: bool) -> Option<usize> {
        match self.errno().filter(|_| is_locked)? {
            libc::ENOMEM | libc::EAGAIN => lock_limit(),
            libc::EPERM => lock_limit().filter(|limit| *limit == 0),
            _ => None,
        }
    }

    /// nvidia-peermem disowns memory that it fails to pin, so a full BAR1 arrives as `EFAULT`.
    /// It is the likely cause if there is nothing wrong with the request itself.
    fn is_full_window(&self, request: &Request) -> bool {
        self.errno() == Some(libc::EFAULT)
            && request.location().kind == MemoryKind::Cuda
            && HAS_DEVICE_ROUTE.load(Relaxed)
            && inspect(request).is_none()
    }

    /// What has run out, if unpinning other memory might make the request succeed. `is_locked`
    /// says whether the request's memory is charged to the lock limit.
    pub(crate) fn shortage(&self, request: &Request, is_locked: bool) -> Option<Shortage> {
        if self.is_exhaustion() {
            let limit = self.lock_limit(is_locked);
            let is_own = matches!(self.errno(), Some(libc::ENOSPC | libc::EDQUOT));
            let shortage = if is_own { Shortage::Registrations } else { Shortage::Memory };
            return limit.is_none_or(|it| request.range().len() <= it).then_some(shortage);
        }
        self.is_full_window(request).then_some(Shortage::DeviceWindow)
    }

    /// The error for a failed registration.
    pub(crate) fn explain(self, request: &Request, is_locked: bool) -> Error {
        let lock_limit = self.lock_limit(is_locked);
        let is_fault = matches!(self.errno(), Some(libc::EFAULT | libc::EACCES));
        let (kind, message) = if lock_limit.is_some() {
            (ErrorKind::LockLimit, "cannot be pinned within the RLIMIT_MEMLOCK")
        } else if self.is_exhaustion() {
            (ErrorKind::RegistrarFull, "the registrar is full, and no idle entry is left to evict")
        } else if self.is_full_window(request) {
            (ErrorKind::RegistrarFull, FULL_WINDOW)
        } else if let Some(cause) = is_fault.then(|| inspect(request)).flatten() {
            cause
        } else if self.errno() == Some(libc::EFAULT) && request.is_on_device() {
            (ErrorKind::RegistrarFailed, no_route(request.location().kind))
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

const FULL_WINDOW: &str = "the GPU's BAR1 seems to be full, and no idle entry is left to evict; \
    `nvidia-smi -q -d MEMORY` shows its size";

/// What a machine lacks whose NIC cannot reach device memory.
fn no_route(kind: MemoryKind) -> &'static str {
    match kind {
        MemoryKind::Cuda => {
            "CUDA memory needs either Linux 5.12, a NIC driver with dma-buf support and NVIDIA's \
             open kernel module, or the nvidia-peermem module"
        }
        _ => {
            "GPU memory needs either Linux 5.12 and NIC and GPU drivers with dma-buf support, or \
             both drivers built with peer-memory support"
        }
    }
}

/// What is wrong with the memory under a request, if anything.
fn inspect(request: &Request) -> Option<(ErrorKind, &'static str)> {
    match request.origin().device() {
        None => inspect_host(request),
        Some((_, allocation)) if !allocation.range.contains(request.range()) => {
            Some((ErrorKind::Unmapped, "the range reaches beyond its device allocation"))
        }
        Some((monitor, allocation)) if !monitor.is_current(allocation) => {
            Some((ErrorKind::Unmapped, "the device memory has been freed"))
        }
        Some((monitor, allocation)) => {
            monitor.obstacle(allocation).map(|why| (ErrorKind::RegistrarFailed, why))
        }
    }
}

fn inspect_host(request: &Request) -> Option<(ErrorKind, &'static str)> {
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
