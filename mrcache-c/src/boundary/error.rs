//! Turning failures and panics into codes, and keeping their details for the calling thread.

use super::codes::{MRCACHE_ERR_INTERNAL, MRCACHE_ERR_SYSTEM, MRCACHE_OK, code_of};
use super::details;
use super::sanitizer::Hidden;
use mrcache_process::heap::{NoMemory, shown};
use mrcache_process::panic_message;
use std::any::Any;
use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::io;
use std::panic::{self, AssertUnwindSafe};

/// The code of a failure whose details have become the thread's last error.
#[must_use]
pub(crate) struct Failure(c_int);

impl Failure {
    pub(crate) fn new(code: c_int, text: impl Display) -> Self {
        Self::detailed(code, None, None, &text)
    }

    /// The system has refused `what`.
    pub(crate) fn system(what: &str, cause: &io::Error) -> Self {
        let text = format_args!("cannot {what}: {}", shown(cause));
        Self::detailed(MRCACHE_ERR_SYSTEM, cause.raw_os_error(), None, &text)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn detailed(
        code: c_int,
        errno: Option<i32>,
        rank: Option<usize>,
        text: &dyn Display,
    ) -> Self {
        details::keep(errno, rank, text);
        Self(code)
    }

    #[cold]
    #[inline(never)]
    fn panicked(payload: Box<dyn Any + Send>) -> Self {
        let text = panic_message(&*payload).unwrap_or("no message");
        Self::new(MRCACHE_ERR_INTERNAL, format_args!("a bug in mrcache: {text}"))
    }
}

impl From<mrcache::Error> for Failure {
    #[cold]
    #[inline(never)]
    fn from(error: mrcache::Error) -> Self {
        Self::detailed(code_of(error.kind()), error.errno(), None, &error)
    }
}

impl From<NoMemory> for Failure {
    fn from(cause: NoMemory) -> Self {
        Self::system("allocate", &cause.into())
    }
}

/// Runs the body of a function that returns a code.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Failure>) -> c_int {
    let _hidden = Hidden::yes();
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    match outcome.unwrap_or_else(|payload| Err(Failure::panicked(payload))) {
        Ok(()) => MRCACHE_OK,
        Err(Failure(code)) => code,
    }
}

/// Runs the body of a function that returns nothing.
#[inline(always)]
pub(crate) fn guard_void(body: impl FnOnce()) {
    guard(|| {
        body();
        Ok(())
    });
}

/// What the calling thread's last failed call failed at, on which range, and what to do about it.
/// It is empty before the first failure. A call that succeeds does not clear it. If there is no
/// memory to keep the details, it says just that.
///
/// Ownership: the library's, and never null. The thread's next failure overwrites it.
/// Threads: each has its own, which ends with it.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_last_error() -> *const c_char {
    details::text()
}

/// The positive `errno` that the registrar or the system gave for that failure, or 0.
///
/// Threads: each has its own.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_last_errno() -> c_int {
    details::errno()
}
