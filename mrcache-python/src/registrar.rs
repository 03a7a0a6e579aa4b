//! The two registrars behind one type: a pair of Python callables, or a verbs domain.

use crate::call::{self, Callable};
use crate::{daemon, types};
use mrcache::{Access, Capabilities, Location, Registrar, RegistrarError};
use pyo3::exceptions::{PyMemoryError, PyOSError};
use pyo3::prelude::*;
use std::sync::{Arc, OnceLock, Weak};
use verbs_reg::Verbs;

/// What `register` is asked for.
#[pyclass(frozen, module = "mrcache")]
pub(crate) struct Request {
    /// The first byte to register. A cached registration has whole pages, so this may lie before the buffer.
    #[pyo3(get)]
    address: usize,
    /// How many bytes to register.
    #[pyo3(get)]
    nbytes: usize,
    access: Access,
    location: Location,
}

#[pymethods]
impl Request {
    /// The rights that the registration needs.
    #[getter]
    fn access<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        types::access(py, self.access)
    }

    /// The kind of memory: "host", "pinned_host", "cuda", "hip" or "managed".
    #[getter]
    fn kind(&self) -> String {
        self.location.kind.to_string().to_lowercase().replace(' ', "_")
    }

    /// The driver's ordinal of the GPU, or None for host memory.
    #[getter]
    fn device(&self) -> Option<u32> {
        self.location.device
    }

    fn __repr__(&self) -> String {
        let Self { address, nbytes, access, .. } = self;
        format!(
            "<mrcache.Request: {nbytes} bytes of {} memory at {address:#x}, {access:?}>",
            self.kind()
        )
    }
}

/// The key of a cache on a verbs domain. It is valid until its handle is released.
#[pyclass(frozen, get_all, module = "mrcache")]
pub(crate) struct Region {
    /// The key for this side's work requests.
    lkey: u32,
    /// The key for a peer's work requests.
    rkey: u32,
    /// The address of the `struct ibv_mr`, which stays the cache's.
    mr: usize,
}

pub(crate) struct Callables {
    pub(crate) register: Py<PyAny>,
    pub(crate) deregister: Py<PyAny>,
    pub(crate) capabilities: Capabilities,
    pub(crate) cache: OnceLock<Weak<mrcache::Cache<Backend>>>,
}

impl Callables {
    fn register(&self, request: &mrcache::Request) -> Result<Key, RegistrarError> {
        // A transport such as NIXL finds a registration by its address, and not by its key. So that
        // of the old pages must be gone before the new ones are registered.
        if let Some(cache) = self.cache.get().and_then(Weak::upgrade) {
            _ = cache.reclaim(); // The exceptions are kept.
        }
        if call::is_interrupted() {
            return Err(RegistrarError::new(libc::EINTR, ""));
        }
        let (range, access, location) = (request.range(), request.access(), request.location());
        let request = Request { address: range.start(), nbytes: range.len(), access, location };
        run(Callable::Register, |py| {
            daemon::call(self.register.bind(py), (request,)).map(|key| Key::Object(key.unbind()))
        })
    }
}

pub(crate) enum Backend {
    /// The Python object of the cache shares them, and shows them to the garbage collector.
    Callables(Arc<Callables>),
    Verbs(Verbs),
}

pub(crate) enum Key {
    Object(Py<PyAny>),
    Verbs(verbs_reg::Key),
}

/// A key as Python gets it.
#[derive(IntoPyObject)]
pub(crate) enum PythonKey {
    Object(Py<PyAny>),
    Verbs(Region),
}

impl Key {
    /// Runs no Python code.
    #[inline]
    pub(crate) fn for_python(&self, py: Python<'_>) -> PythonKey {
        match self {
            Self::Object(key) => PythonKey::Object(key.clone_ref(py)),
            Self::Verbs(key) => PythonKey::Verbs(Region {
                lkey: key.lkey(),
                rkey: key.rkey(),
                mr: key.as_raw().addr(),
            }),
        }
    }
}

impl Registrar for Backend {
    type Key = Key;

    fn register(&self, request: &mrcache::Request) -> Result<Key, RegistrarError> {
        match self {
            Self::Verbs(verbs) => verbs.register(request).map(Key::Verbs),
            Self::Callables(callables) => callables.register(request),
        }
    }

    fn deregister(&self, key: Key) -> Result<(), RegistrarError> {
        match (self, key) {
            (Self::Verbs(verbs), Key::Verbs(key)) => verbs.deregister(key),
            (Self::Callables(callables), Key::Object(key)) => run(Callable::Deregister, |py| {
                daemon::call(callables.deregister.bind(py), (key,)).map(drop)
            }),
            _ => unreachable!("a key goes back to the registrar that made it"),
        }
    }

    fn capabilities(&self) -> Capabilities {
        match self {
            Self::Verbs(verbs) => verbs.capabilities(),
            Self::Callables(callables) => callables.capabilities,
        }
    }

    fn locks_device_memory(&self) -> bool {
        matches!(self, Self::Verbs(verbs) if verbs.locks_device_memory())
    }

    fn uses_only_dmabufs(&self) -> bool {
        matches!(self, Self::Verbs(verbs) if verbs.uses_only_dmabufs())
    }
}

/// Calls into Python. An exception is kept for the caller, and the cache learns its `errno`.
fn run<T>(
    which: Callable,
    call: impl FnOnce(Python<'_>) -> PyResult<T>,
) -> Result<T, RegistrarError> {
    let attached = |py: Python<'_>| {
        call(py).map_err(|exception| {
            let error = RegistrarError::new(errno_of(py, &exception), exception.to_string());
            call::keep(py, which, exception);
            error
        })
    };
    Python::try_attach(attached).unwrap_or_else(|| {
        Err(RegistrarError::new(libc::ECANCELED, "the interpreter is shutting down"))
    })
}

fn errno_of(py: Python<'_>, exception: &PyErr) -> i32 {
    if exception.is_instance_of::<PyOSError>(py) {
        exception.value(py).getattr("errno").and_then(|it| it.extract()).unwrap_or(libc::EIO)
    } else if exception.is_instance_of::<PyMemoryError>(py) {
        libc::ENOMEM
    } else {
        libc::EIO
    }
}
