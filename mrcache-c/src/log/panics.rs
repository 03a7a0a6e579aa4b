//! Sending the library's panics to the log.

use std::panic;

/// This runs when the library is loaded, because Rust's own hook would print.
/// The library has its own copy of `std`, so no other code's panics are affected.
#[used]
#[unsafe(link_section = ".init_array")]
static LOG_PANICS: extern "C" fn() = {
    extern "C" fn install() {
        panic::set_hook(Box::new(|panic| mrcache_log::error!("{panic}")));
    }
    install
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::boundary::codes::MRCACHE_ERR_INTERNAL;
    use crate::boundary::error::{guard, mrcache_last_error};
    use crate::log::{MRCACHE_LOG_ERROR, mrcache_set_log};
    use std::ffi::{CStr, c_char, c_void};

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
