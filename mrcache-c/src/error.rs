//! Turning failures and panics into codes, and keeping their details for the calling thread.

use crate::codes::{MRCACHE_ERR_INTERNAL, MRCACHE_ERR_SYSTEM, MRCACHE_OK, code_of};
use crate::details::Details;
use crate::text::write_cut;
use monitor_core::internal::heap::{NoMemory, shown};
use monitor_core::internal::panic_message;
use std::any::Any;
use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::io;
use std::panic::{self, AssertUnwindSafe};

/// Reads the calling thread's details, if it has any.
pub(crate) fn last<T>(read: fn(&Details) -> T) -> Option<T> {
    // SAFETY: only this thread has the pointer, and it is not writing.
    Details::ours().map(|last| read(unsafe { last.as_ref() }))
}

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
        if let Some(mut last) = Details::made() {
            // SAFETY: only this thread has the pointer, and `text` calls nothing that uses it.
            unsafe {
                let last = last.as_mut();
                (last.errno, last.rank) = (errno.unwrap_or(0), rank.map_or(-1, |it| it as c_int));
                write_cut(last.text.as_mut_ptr(), last.text.len(), text);
            }
        }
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

/// Runs the body of a function that returns a code. Success costs nothing.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Failure>) -> c_int {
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

/// Rust's own hook would print. The library has its own copy of `std`, so no other code's panics
/// are affected.
#[used]
#[unsafe(link_section = ".init_array")]
static LOG_PANICS: extern "C" fn() = {
    extern "C" fn install() {
        panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
    install
};

/// What the calling thread's last failed call failed at, on which range, and what to do about it.
/// It is empty before the first failure. A call that succeeds does not clear it. If there is no
/// memory to keep the details, it says just that.
///
/// Ownership: the library's, and never null. The thread's next failure overwrites it.
/// Threads: each has its own, which ends with it.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_last_error() -> *const c_char {
    let lost = c"(there was no memory to describe the failure)";
    last(|last| last.text.as_ptr())
        .unwrap_or(if Details::may_be_lost() { lost } else { c"" }.as_ptr())
}

/// The positive `errno` that the registrar or the system gave for that failure, or 0.
///
/// Threads: each has its own.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_last_errno() -> c_int {
    last(|last| last.errno).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::{MRCACHE_LOG_ERROR, mrcache_set_log};
    use std::ffi::{CStr, c_void};

    /// No input is known to cause a panic, so this cannot be tested from C.
    #[test]
    fn a_panic_becomes_a_code_and_is_logged_instead_of_printed() {
        unsafe extern "C" fn record(log: *mut c_void, _level: u32, message: *const c_char) {
            // SAFETY: the test's string, and the header's rules.
            unsafe { *log.cast::<String>() += &CStr::from_ptr(message).to_string_lossy() };
        }
        let mut log = String::new();
        // SAFETY: the log outlives its use, and the text is copied before the next failure.
        let (code, text) = unsafe {
            mrcache_set_log(MRCACHE_LOG_ERROR, Some(record), (&raw mut log).cast());
            let code = guard(|| panic!("{}", "é".repeat(1000)));
            mrcache_set_log(0, None, std::ptr::null_mut());
            (code, CStr::from_ptr(mrcache_last_error()).to_owned())
        };
        drop(panic::take_hook()); // So that a failed assertion is shown.
        assert_eq!(code, MRCACHE_ERR_INTERNAL);
        assert_eq!(text.to_str(), Ok(&*format!("a bug in mrcache: {}", "é".repeat(502))));
        assert!(log.starts_with("panicked at ") && log.contains("ééé"), "{log}");
    }
}
