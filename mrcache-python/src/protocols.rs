//! Finding the bytes of a Python object, through the buffer protocol or else through DLPack.

use crate::dlpack;
use crate::memory::{Memory, View};
use mrcache::Access;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

#[inline(always)]
pub(crate) fn memory_of(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Memory> {
    // SAFETY: the object is alive, and the GIL is held.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
        return match View::of(object) {
            Some(view) => view.into_memory(access),
            // CuPy's and JAX's arrays offer the buffer protocol too, and refuse it on a device.
            None => exported(object, access, Some(PyErr::fetch(object.py()))),
        };
    }
    match dlpack::describer(object)? {
        Some(describer) => describer.memory(object),
        None => exported(object, access, None),
    }
}

#[inline(never)]
fn exported(object: &Bound<'_, PyAny>, access: Access, refusal: Option<PyErr>) -> PyResult<Memory> {
    if object.hasattr(intern!(object.py(), "__dlpack__"))? {
        return dlpack::export(object, access);
    }
    Err(refusal.unwrap_or(PyTypeError::new_err(format!(
        "a buffer or a DLPack tensor is needed, not {}; `acquire_address` takes an address",
        object.get_type().name()?
    ))))
}
