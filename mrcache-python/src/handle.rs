//! What the cache lends.

use crate::interpreter::{GilCell, in_destructor, is_exiting};
use crate::memory::Memory;
use crate::registrar::{Backend, Key, PythonKey};
use crate::{call, types};
use mrcache::Pool;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use std::mem;

type Registration = mrcache::Handle<Backend>;

/// Keeps a registration valid, and the acquired object alive, until it is released.
///
/// Leaving its `with` block releases it, and so does dropping the last reference to it. Keep it
/// until the transfer has completed. Any thread may release it.
#[pyclass(frozen, module = "mrcache")]
pub(crate) struct Handle(GilCell<Held>);

struct Held {
    registration: Registration,
    pool: Option<Box<Pool<Backend>>>,
    memory: Memory,
    /// Never called. It keeps the callables, or the owner of the domain, from the garbage collector.
    cache: Py<PyAny>,
}

impl Handle {
    #[inline]
    pub(crate) fn new(
        registration: Registration,
        memory: Memory,
        cache: &Bound<'_, PyAny>,
    ) -> Self {
        Self(GilCell::new(Held { registration, pool: None, memory, cache: cache.clone().unbind() }))
    }

    pub(crate) fn of_pool(pool: Pool<Backend>, memory: Memory, cache: &Bound<'_, PyAny>) -> Self {
        let (registration, cache) = (pool.handle().clone(), cache.clone().unbind());
        Self(GilCell::new(Held { registration, pool: Some(Box::new(pool)), memory, cache }))
    }

    #[inline]
    fn read<T>(&self, py: Python<'_>, read: impl FnOnce(&Held) -> T) -> PyResult<T> {
        self.0.with(py, read).ok_or_else(|| PyValueError::new_err("the handle has been released"))
    }
}

/// Whether the release may be slow, with no callable to let go of the GIL. Closing a cache retires
/// all its entries.
#[inline]
fn may_deregister_natively(it: &Registration) -> bool {
    matches!(it.key(), Key::Verbs(_)) && (it.uncached().is_some() || it.is_retired())
}

#[pymethods]
impl Handle {
    /// What `register` returned, or a `Region` from a cache on a verbs domain.
    #[getter]
    fn key(&self, py: Python<'_>) -> PyResult<PythonKey> {
        self.read(py, |held| held.registration.key().for_python(py))
    }

    /// The address of the acquired object's first byte.
    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, |held| held.memory.address)
    }

    /// The acquired object's length in bytes.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, |held| held.memory.nbytes)
    }

    /// The address and the length of all that the registration covers, and so of all that its key exposes.
    #[getter]
    fn registered(&self, py: Python<'_>) -> PyResult<(usize, usize)> {
        let range = self.read(py, |held| held.registration.range())?;
        Ok((range.start(), range.len()))
    }

    /// The registration's rights, which may be more than were asked for.
    #[getter]
    fn access<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        types::access(py, self.read(py, |held| held.registration.access())?)
    }

    /// The driver's ordinal of the GPU, or None for host memory.
    #[getter]
    fn device(&self, py: Python<'_>) -> PyResult<Option<u32>> {
        self.read(py, |held| held.registration.location().device)
    }

    /// Why the cache will not keep the registration, or None if it will.
    #[getter]
    fn uncached(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.read(py, |held| held.registration.uncached().map(|why| why.to_string()))
    }

    /// Lets go of the registration and of the object. A second call does nothing.
    #[inline]
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let Some(Held { registration, pool, memory, cache: _cache }) = self.0.take(py) else {
            return Ok(());
        };
        if is_exiting() {
            mem::forget((registration, pool, memory));
            return Ok(());
        }
        // The registration goes before the memory and the cache.
        call::releasing(py, || {
            if pool.is_some() || may_deregister_natively(&registration) {
                py.detach(|| drop((registration, pool)));
            } else {
                drop(registration);
            }
        })
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get().read(slf.py(), |_| ())?;
        Ok(slf)
    }

    #[pyo3(signature = (_class, _exception, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        _class: &Bound<'_, PyAny>,
        _exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self.release(py)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let text =
            |held: &Held| format!("{} bytes at {:#x}", held.memory.nbytes, held.memory.address);
        format!("<mrcache.Handle: {}>", self.0.with(py, text).unwrap_or("released".into()))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.traverse(visit, |held, visit| {
            visit.call(&held.cache)?;
            held.memory.owner.traverse(visit)
        })
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            in_destructor(|py| self.release(py));
        }
    }
}
