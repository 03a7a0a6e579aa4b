//! A native object that calls use without the GIL, and that another thread may close meanwhile.

use crate::interpreter::{GilCell, in_destructor, is_exiting};
use crate::{call, types};
use pyo3::prelude::*;
use std::mem;
use std::ops::Deref;
use std::sync::Arc;

pub(crate) struct Shared<T>(GilCell<Arc<T>>);

/// One call's share. The last one of a closed object drops it, without the GIL.
pub(crate) struct Share<'py, T: Send + Sync>(Python<'py>, Option<Arc<T>>);

impl<T: Send + Sync> Shared<T> {
    pub(crate) fn new(value: Arc<T>) -> Self {
        Self(GilCell::new(value))
    }

    /// `name` is what the error calls the object.
    #[inline]
    pub(crate) fn share<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Share<'py, T>> {
        match self.0.with(py, Arc::clone) {
            None => Err(types::error(py, "Closed", format_args!("the {name} is closed"), None)),
            value => Ok(Share(py, value)),
        }
    }

    /// Uses the object with the GIL held, unless it is closed. `read` must run no Python code.
    #[inline(always)]
    pub(crate) fn with<U>(&self, py: Python<'_>, read: impl FnOnce(&T) -> U) -> Option<U> {
        self.0.with(py, |value| read(value))
    }

    #[inline]
    pub(crate) fn is_closed(&self, py: Python<'_>) -> bool {
        self.0.with(py, |_| ()).is_none()
    }

    /// Gives the owner's share, unless it is closed already or the interpreter is exiting.
    pub(crate) fn close<'py>(&self, py: Python<'py>) -> Option<Share<'py, T>> {
        let value = self.0.take(py)?;
        if is_exiting() {
            mem::forget(value);
            return None;
        }
        Some(Share(py, Some(value)))
    }
}

impl<T: Send + Sync> Deref for Share<'_, T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        self.1.as_ref().expect("it is taken only by `drop`")
    }
}

impl<T: Send + Sync> Drop for Share<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(value) = self.1.take().and_then(Arc::into_inner) {
            in_destructor(|_| call::releasing(self.0, || self.0.detach(|| drop(value))));
        }
    }
}
