//! Reading variables of the environment, which `std` could only copy. Use each value at once.

use std::ffi::CStr;

/// A variable's value, as the program's other libraries see it.
pub fn variable(name: &CStr) -> Option<&CStr> {
    // SAFETY: the result is null or a C string. Whoever changes the environment excludes its readers.
    unsafe { libc::getenv(name.as_ptr()).as_ref().map(|it| CStr::from_ptr(it)) }
}

/// As [`variable`], but a set-user-ID program has none, so that its caller cannot make it write.
pub fn secure_variable(name: &CStr) -> Option<&CStr> {
    // SAFETY: no preconditions.
    variable(name).filter(|_| unsafe { libc::getauxval(libc::AT_SECURE) } == 0)
}
