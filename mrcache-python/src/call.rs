//! Carrying the exceptions of the user's callables across the cache, which knows only `errno`s.
//!
//! The callables run on the thread that has called the cache, so what they raise waits in
//! thread-local storage until that call ends.

use crate::{interpreter, logging, types};
use mrcache::{Error, ErrorKind};
use pyo3::exceptions::{PyBaseException, PyException};
use pyo3::prelude::*;
use std::cell::RefCell;

#[derive(Default)]
struct Raised {
    /// The first `KeyboardInterrupt` or its like, which no retry may swallow.
    interrupt: Option<Py<PyBaseException>>,
    /// The latest, as the cache retries with less than it first asked for.
    by_register: Option<Py<PyBaseException>>,
    by_deregister: Vec<Py<PyBaseException>>,
}

thread_local! {
    static RAISED: RefCell<Option<Box<Raised>>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy)]
pub(crate) enum Callable {
    Register,
    Deregister,
}

/// Keeps an exception for the call that this thread is in.
pub(crate) fn keep(py: Python<'_>, callable: Callable, error: PyErr) {
    let is_interrupt = !error.is_instance_of::<PyException>(py);
    let exception = error.into_value(py);
    // Dropping an exception runs Python code, so nothing stays borrowed meanwhile.
    let mut raised = RAISED.take().unwrap_or_default();
    match callable {
        _ if is_interrupt => _ = raised.interrupt.get_or_insert(exception),
        Callable::Register => raised.by_register = Some(exception),
        Callable::Deregister => raised.by_deregister.push(exception),
    }
    RAISED.set(Some(raised));
}

/// Whether the call that this thread is in is going to raise an interrupt.
pub(crate) fn is_interrupted() -> bool {
    RAISED.with_borrow(|raised| raised.as_ref().is_some_and(|raised| raised.interrupt.is_some()))
}

/// Runs `work`, and returns what the callables have raised in it. They may call a cache in turn.
#[inline]
fn catch<T>(work: impl FnOnce() -> T) -> (T, Option<Box<Raised>>) {
    RAISED.with(|raised| {
        let outer = raised.take();
        (work(), raised.replace(outer))
    })
}

impl Raised {
    /// The exception for the caller, if any. The others of `deregister` go to `sys.unraisablehook`.
    #[cold]
    fn choose(self, py: Python<'_>, wants_registers: bool, wants_any: bool) -> Option<PyErr> {
        let as_error = |it: Py<PyBaseException>| PyErr::from_value(it.into_bound(py).into_any());
        let mut others = self.by_deregister.into_iter();
        let chosen = self.interrupt.or(self.by_register.filter(|_| wants_registers));
        let chosen = chosen.or_else(|| wants_any.then(|| others.next()).flatten());
        others.for_each(|other| as_error(other).write_unraisable(py, None));
        chosen.map(as_error)
    }
}

/// A look for a hit, with the GIL held. It deregisters only if it comes upon a stale entry.
#[inline]
pub(crate) fn quickly<T>(py: Python<'_>, work: impl FnOnce() -> T) -> PyResult<T> {
    let (value, raised) = catch(work);
    raised.and_then(|raised| raised.choose(py, false, false)).map_or(Ok(value), Err)
}

/// A release, which raises what `deregister` does.
#[inline]
pub(crate) fn releasing(py: Python<'_>, work: impl FnOnce()) -> PyResult<()> {
    catch(work).1.and_then(|raised| raised.choose(py, false, true)).map_or(Ok(()), Err)
}

/// Any call that may wait, which runs without the GIL. `wrap` then gives its result to Python, so
/// that it is released properly if there is an interrupt to raise instead.
pub(crate) fn slowly<T: Send, U>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Error> + Send,
    wrap: impl FnOnce(T) -> U,
) -> PyResult<U> {
    if interpreter::is_exiting() {
        return Err(types::error(py, "Closed", "the interpreter is shutting down", None));
    }
    logging::follow_level(py)?;
    let (result, raised) = catch(|| py.detach(work));
    let result = result.map(wrap);
    let kind = result.as_ref().err().map(Error::kind);
    let is_registrars = kind == Some(ErrorKind::RegistrarFailed);
    let exception = raised.and_then(|raised| raised.choose(py, kind.is_some(), is_registrars));
    logging::deliver(py)?;
    match (exception, result) {
        (None, result) => result.map_err(|error| types::cache_error(py, &error)),
        // The cache has found the cause, such as the lock limit.
        (Some(exception), Err(error)) if !is_registrars => {
            exception.add_note(py, format!("mrcache: {error}"))?;
            Err(exception)
        }
        (Some(exception), _) => Err(exception),
    }
}
