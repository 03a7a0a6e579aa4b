//! Running Python code, which may let go of the GIL, on what may be a daemon thread.
//!
//! Before 3.14, an exiting interpreter ends a daemon thread that wants the GIL back with
//! `pthread_exit`, and unwinding through Rust would abort the process. Such a thread stops for good
//! here instead, as later versions have it do by themselves. PyO3 does that only for its own waits.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::hint::black_box;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::thread;

/// Makes a call through a pointer, so that the compiler cannot take it for one that never unwinds.
#[inline]
fn stopping<F, T>(function: F, call: impl FnOnce(F) -> T) -> T {
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }
    let stop = Stop;
    let result = call(black_box(function));
    mem::forget(stop);
    result
}

unsafe extern "C-unwind" {
    fn PyObject_CallObject(
        callable: *mut ffi::PyObject,
        tuple: *mut ffi::PyObject,
    ) -> *mut ffi::PyObject;
    fn PyBuffer_Release(view: *mut ffi::Py_buffer);
    fn Py_DecRef(object: *mut ffi::PyObject);
}

/// A tuple.
pub(crate) trait Arguments<'py>: IntoPyObject<'py, Output = Bound<'py, PyTuple>> {}

impl<'py, T: IntoPyObject<'py, Output = Bound<'py, PyTuple>>> Arguments<'py> for T {}

pub(crate) fn call<'py>(
    callable: &Bound<'py, PyAny>,
    arguments: impl Arguments<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = callable.py();
    let arguments = Kept::new(arguments.into_pyobject(py).map_err(Into::into)?.into_any());
    // SAFETY: the GIL is held. The result is a new reference, or null with an exception set.
    unsafe {
        let function: unsafe extern "C-unwind" fn(_, _) -> _ = PyObject_CallObject;
        let result = stopping(function, |call| call(callable.as_ptr(), arguments.as_ptr()));
        Bound::from_owned_ptr_or_err(py, result)
    }
}

/// # Safety
/// The GIL is held, and the view has been filled in and not yet released.
#[inline]
pub(crate) unsafe fn release_view(view: &mut ffi::Py_buffer) {
    let function: unsafe extern "C-unwind" fn(_) = PyBuffer_Release;
    // SAFETY: the caller's promise.
    stopping(function, |release| unsafe { release(view) });
}

/// A reference that may be the last, to an object whose destructor may let go of the GIL, as those
/// of an `mmap` and of a tensor do.
pub(crate) struct Kept(ManuallyDrop<Py<PyAny>>);

impl Kept {
    #[inline]
    pub(crate) fn new(object: Bound<'_, PyAny>) -> Self {
        Self(ManuallyDrop::new(object.unbind()))
    }
}

impl Deref for Kept {
    type Target = Py<PyAny>;

    fn deref(&self) -> &Py<PyAny> {
        &self.0
    }
}

impl Drop for Kept {
    #[inline]
    fn drop(&mut self) {
        let function: unsafe extern "C-unwind" fn(_) = Py_DecRef;
        // SAFETY: the GIL is held, and the reference is not used again.
        Python::attach(|_| stopping(function, |release| unsafe { release(self.0.as_ptr()) }));
    }
}
