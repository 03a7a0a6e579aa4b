//! The bytes of a Python object, and what keeps them where they are.

use crate::daemon::{self, Kept};
use mrcache::{Access, MemoryKind};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, ffi};
use std::ffi::c_char;
use std::mem::ManuallyDrop;

/// Some bytes, and what keeps them alive.
pub(crate) struct Memory {
    pub(crate) address: usize,
    pub(crate) nbytes: usize,
    /// The kind of device that the object says it is on.
    pub(crate) device: Option<MemoryKind>,
    pub(crate) owner: Owner,
}

pub(crate) enum Owner {
    Nobody,
    Object(Kept),
    View(Box<View>),
}

#[cold]
pub(crate) fn not_contiguous() -> PyErr {
    PyValueError::new_err(
        "the array is not contiguous; acquire the array that it is a view of, or make a copy with \
         numpy.ascontiguousarray() or Tensor.contiguous()",
    )
}

#[inline]
pub(crate) fn check_rights(is_read_only: bool, access: Access) -> PyResult<()> {
    if is_read_only && access.writes() {
        let text = format!("the buffer is read-only, so it cannot be acquired with {access:?}");
        return Err(PyValueError::new_err(text));
    }
    Ok(())
}

impl Owner {
    pub(crate) fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match self {
            Self::Nobody => Ok(()),
            Self::Object(object) => visit.call(&**object),
            Self::View(view) => visit.call(view.exporter.as_deref()),
        }
    }
}

/// An export through the buffer protocol, which stops a `bytearray` from being resized and an
/// `mmap` from being closed. PyO3's own asks for a format, which NumPy has none of for dates.
pub(crate) struct View {
    /// It may point into itself, so a view stays in its box.
    raw: ffi::Py_buffer,
    /// The reference that `raw` owns.
    exporter: Option<ManuallyDrop<Py<PyAny>>>,
}

// SAFETY: the export belongs to no thread, and is released with the GIL held.
unsafe impl Send for View {}

impl View {
    /// `None` leaves an exception set.
    #[inline(always)]
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> Option<Box<Self>> {
        let mut view = Box::new(Self { raw: ffi::Py_buffer::new(), exporter: None });
        // SAFETY: the GIL is held. `raw.obj` is left null, or a reference that lasts until `drop`.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), &mut view.raw, ffi::PyBUF_STRIDES) != 0 {
                return None;
            }
            let exporter = Bound::from_owned_ptr_or_opt(object.py(), view.raw.obj);
            view.exporter = exporter.map(|it| ManuallyDrop::new(it.unbind()));
        }
        Some(view)
    }

    #[inline(always)]
    pub(crate) fn into_memory(self: Box<Self>, access: Access) -> PyResult<Memory> {
        // SAFETY: the buffer has been filled in.
        if unsafe { ffi::PyBuffer_IsContiguous(&self.raw, b'A' as c_char) } == 0 {
            return Err(not_contiguous());
        }
        check_rights(self.raw.readonly != 0, access)?;
        let (address, nbytes) = (self.raw.buf.addr(), self.raw.len as usize);
        Ok(Memory { address, nbytes, device: None, owner: Owner::View(self) })
    }
}

impl Drop for View {
    #[inline]
    fn drop(&mut self) {
        if self.exporter.is_some() {
            // SAFETY: the buffer has been filled in, and is released once.
            Python::attach(|_| unsafe { daemon::release_view(&mut self.raw) });
        }
    }
}
