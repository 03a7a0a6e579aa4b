//! What PyO3 does not offer: state under the GIL, finalizers, and noticing the interpreter's exit.

use pyo3::prelude::*;
use pyo3::{PyClass, PyTraverseError, PyVisit, ffi};
use std::cell::RefCell;
use std::ptr::null_mut;

/// A value that the GIL guards, until it is taken. Unlike a lock, it costs no atomic instruction
/// and no fork can copy it locked.
pub(crate) struct GilCell<T>(RefCell<Option<T>>);

// SAFETY: each method on `&self` takes a proof of the GIL, and the module declares that it needs one.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(RefCell::new(Some(value)))
    }

    pub(crate) const fn empty() -> Self {
        Self(RefCell::new(None))
    }

    #[inline]
    pub(crate) fn is_empty(&mut self) -> bool {
        self.0.get_mut().is_none()
    }

    pub(crate) fn replace(&self, _: Python<'_>, value: T) -> Option<T> {
        self.0.replace(Some(value))
    }

    /// `None` if the value is gone. `read` must run no Python code, which could come to `take`.
    #[inline(always)]
    pub(crate) fn with<U>(&self, _: Python<'_>, read: impl FnOnce(&T) -> U) -> Option<U> {
        self.0.borrow().as_ref().map(read)
    }

    #[inline]
    pub(crate) fn take(&self, _: Python<'_>) -> Option<T> {
        self.0.take()
    }

    pub(crate) fn traverse(
        &self,
        visit: PyVisit<'_>,
        traverse: impl FnOnce(&T, PyVisit<'_>) -> Result<(), PyTraverseError>,
    ) -> Result<(), PyTraverseError> {
        self.0.borrow().as_ref().map_or(Ok(()), |value| traverse(value, visit))
    }
}

/// Whether the interpreter has run its `atexit` handlers. From then on modules are being torn
/// down, and daemon threads stop for good wherever they next want the GIL, perhaps in a registrar.
#[inline]
pub(crate) fn is_exiting() -> bool {
    // SAFETY: it may be called at any time.
    unsafe { ffi::Py_IsInitialized() == 0 }
}

/// Has the garbage collector call `method` before it breaks a cycle, while the callables in that
/// cycle still work. PyO3 cannot declare a `__del__`, and calls none when a count falls to zero.
pub(crate) fn finalize_with<T: PyClass>(py: Python<'_>, method: &str) -> PyResult<()> {
    let class = py.get_type::<T>();
    class.setattr("__del__", class.getattr(method)?)
}

/// Runs the `Drop` of a class, which has nobody to raise to, and may run while an exception unwinds.
#[inline]
pub(crate) fn in_destructor(work: impl FnOnce(Python<'_>) -> PyResult<()>) {
    Python::attach(|py| {
        let [mut class, mut value, mut traceback] = [null_mut(); 3];
        let is_unwinding = PyErr::occurred(py);
        if is_unwinding {
            // SAFETY: the GIL is held, and the three references are given back below.
            unsafe { ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback) };
        }
        if let Err(error) = work(py) {
            error.write_unraisable(py, None);
        }
        if is_unwinding {
            // SAFETY: as above.
            unsafe { ffi::PyErr_Restore(class, value, traceback) };
        }
    });
}
