//! The registered allocator.

use crate::cache::Cache;
use crate::interpreter::{GilCell, in_destructor, is_exiting};
use crate::registrar::{Backend, PythonKey};
use crate::shared::Shared;
use crate::{call, types};
use mrcache_alloc::Error;
use pyo3::exceptions::{PyBufferError, PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, ffi};
use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;
use std::{mem, ptr};

/// Hands out buffers that lie in huge pages which stay registered with `cache`.
///
/// All have the rights `access`. `max_bytes` bounds the memory that it keeps, in use or not.
#[pyclass(frozen, module = "mrcache")]
pub(crate) struct Allocator {
    native: Shared<mrcache_alloc::Allocator<Backend>>,
    cache: Py<Cache>,
}

#[pymethods]
impl Allocator {
    #[new]
    #[pyo3(signature = (cache, access=0, *, max_bytes=None))]
    fn new(cache: Bound<'_, Cache>, access: u32, max_bytes: Option<usize>) -> PyResult<Self> {
        let access = types::access_from(access)?;
        let mut native =
            mrcache_alloc::Allocator::new(cache.get().share(cache.py())?.clone(), access);
        if let Some(max_bytes) = max_bytes {
            native = native.with_max_bytes(max_bytes);
        }
        Ok(Self { native: Shared::new(Arc::new(native)), cache: cache.unbind() })
    }

    /// A buffer of `nbytes` bytes, which are zeroes or what an earlier buffer has left.
    ///
    /// It raises `MemoryError` if that does not fit under the bound.
    fn alloc(slf: &Bound<'_, Self>, nbytes: usize) -> PyResult<Buffer> {
        let py = slf.py();
        let (_open, share) =
            (slf.get().cache.get().share(py)?, slf.get().native.share(py, "allocator")?);
        let native = &*share;
        let alloc = || match native.alloc(nbytes) {
            Err(Error::Register(error)) => Err(error),
            other => Ok(other),
        };
        let wrap = |native| {
            let allocator = slf.clone().unbind();
            Buffer(GilCell::new(Lent { native, nbytes, exports: Cell::new(0), allocator }))
        };
        call::slowly(py, alloc, |result| result.map(wrap))?.map_err(|error| match error {
            Error::ZeroLength => types::error(py, "ZeroLength", error, None),
            _ => PyMemoryError::new_err(error.to_string()),
        })
    }

    /// Deregisters and unmaps the memory that no buffer is in.
    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        let share = self.native.share(py, "allocator")?;
        let native = &*share;
        call::releasing(py, || py.detach(|| native.trim()))
    }

    /// The bytes that it keeps registered now, in use or not.
    #[getter]
    fn reserved_bytes(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.native.share(py, "allocator")?.reserved_bytes())
    }

    /// Gives back the idle memory, and the rest as its buffers are freed. Its collection does so too.
    fn close(&self, py: Python<'_>) {
        drop(self.native.close(py));
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.cache)
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        Python::attach(|py| self.close(py));
    }
}

/// Registered memory with the buffer protocol, as for `numpy.frombuffer` and `torch.frombuffer`.
///
/// It is freed when the last reference to it goes, that of an array over it included. Keep one
/// until the transfer has completed.
#[pyclass(frozen, weakref, module = "mrcache")]
pub(crate) struct Buffer(GilCell<Lent>);

struct Lent {
    native: mrcache_alloc::Buffer<Backend>,
    nbytes: usize,
    exports: Cell<usize>,
    allocator: Py<Allocator>,
}

impl Buffer {
    fn read<T>(&self, py: Python<'_>, read: impl FnOnce(&Lent) -> T) -> PyResult<T> {
        self.0.with(py, read).ok_or_else(|| PyValueError::new_err("the buffer has been freed"))
    }
}

#[pymethods]
impl Buffer {
    /// The key of its registration, which other buffers share.
    #[getter]
    fn key(&self, py: Python<'_>) -> PyResult<PythonKey> {
        self.read(py, |lent| lent.native.key().for_python(py))
    }

    /// The address of its first byte.
    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, |lent| lent.native.addr())
    }

    /// Its length in bytes.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, |lent| lent.nbytes)
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        self.nbytes(py)
    }

    /// Frees the memory. In a cycle of garbage a view may still be used, and then it is leaked.
    fn _finalize(&self, py: Python<'_>) -> PyResult<()> {
        let Some(Lent { native, exports, allocator, .. }) = self.0.take(py) else { return Ok(()) };
        if exports.get() > 0 || is_exiting() {
            mem::forget(native);
            return Ok(());
        }
        call::releasing(py, || match allocator.get().native.is_closed(py) {
            true => py.detach(|| drop(native)),
            false => drop(native),
        })
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (py, buffer) = (slf.py(), slf.get());
        let span = buffer.0.with(py, |lent| (lent.native.addr(), lent.nbytes));
        let (address, len) =
            span.ok_or_else(|| PyBufferError::new_err("the buffer has been freed"))?;
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python gives a view to fill. It refers to the buffer, which keeps the memory.
        if unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, len as isize, 0, flags) } != 0
        {
            return Err(PyErr::fetch(py));
        }
        buffer.read(py, |lent| lent.exports.update(|count| count + 1))
    }

    unsafe fn __releasebuffer__(slf: Bound<'_, Self>, _view: *mut ffi::Py_buffer) {
        slf.get().0.with(slf.py(), |lent| lent.exports.update(|count| count - 1));
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.traverse(visit, |lent, visit| visit.call(&lent.allocator))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        in_destructor(|py| self._finalize(py));
    }
}
