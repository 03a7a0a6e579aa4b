//! The native half of the Python package `mrcache`. Doc comments on its classes are their docstrings.
//!
//! Three rules keep it clear of deadlocks with the interpreter:
//!
//! - No thread of the library takes the GIL. A cache over Python callables has no background
//!   thread and no fork handler that calls them, and log records wait for a thread of Python's.
//! - Whatever may wait for another thread lets go of the GIL first. Only hits and their releases keep it.
//! - Once the interpreter is shutting down, nothing is deregistered or waited for.

mod allocator;
mod cache;
mod call;
mod daemon;
mod dlpack;
mod handle;
mod interpreter;
mod logging;
mod memory;
mod protocols;
mod registrar;
mod settings;
mod shared;
mod types;

use pyo3::prelude::*;

// `GilCell` relies on the GIL.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    types::load(py)?;
    logging::start();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<cache::Cache>()?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<registrar::Request>()?;
    module.add_class::<registrar::Region>()?;
    module.add_class::<allocator::Allocator>()?;
    module.add_class::<allocator::Buffer>()?;
    interpreter::finalize_with::<allocator::Allocator>(py, "close")?;
    interpreter::finalize_with::<allocator::Buffer>(py, "_finalize")?;
    interpreter::finalize_with::<cache::Cache>(py, "close")?;
    interpreter::finalize_with::<handle::Handle>(py, "release")
}
