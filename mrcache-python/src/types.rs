//! What the package's Python half defines, and the conversions to it.

use crate::daemon::{self, Arguments};
use mrcache::{Access, Counters, UncachedReason};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;
use std::fmt::Display;

/// Loaded with the module, so that no later call takes the import lock.
static TYPES: PyOnceLock<Py<PyModule>> = PyOnceLock::new();

pub(crate) fn load(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    Ok(TYPES.get_or_try_init(py, || py.import("mrcache._types").map(Bound::unbind))?.bind(py))
}

/// Calls one of its classes or functions.
pub(crate) fn call<'py>(
    py: Python<'py>,
    name: &str,
    arguments: impl Arguments<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    daemon::call(&load(py)?.getattr(name)?, arguments)
}

/// A `mrcache.Error`.
pub(crate) fn error(py: Python<'_>, kind: &str, text: impl Display, errno: Option<i32>) -> PyErr {
    let made = call(py, "Error", (text.to_string(), kind, errno));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn cache_error(py: Python<'_>, cause: &mrcache::Error) -> PyErr {
    error(py, &format!("{:?}", cause.kind()), cause, cause.errno())
}

#[inline]
pub(crate) fn access_from(bits: u32) -> PyResult<Access> {
    Access::from_bits(bits)
        .ok_or_else(|| PyValueError::new_err(format!("{bits} is no combination of mrcache.Access")))
}

pub(crate) fn access(py: Python<'_>, access: Access) -> PyResult<Bound<'_, PyAny>> {
    call(py, "Access", (access.bits(),))
}

pub(crate) fn counters<'py>(py: Python<'py>, it: &Counters) -> PyResult<Bound<'py, PyAny>> {
    let uncached = UncachedReason::ALL.iter().map(|&why| (why.name(), it.uncached(why)));
    let fields = (
        it.hits,
        it.misses,
        it.merges,
        it.evictions,
        it.invalidations,
        it.failed_deregistrations,
        it.registrations,
        it.pinned_bytes,
        it.peak_pinned_bytes,
        it.registering.as_secs_f64(),
        uncached.into_py_dict(py)?,
    );
    call(py, "Counters", fields)
}
