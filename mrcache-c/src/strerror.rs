//! The meaning of every code. Each part of the library numbers and words its own.

use crate::boundary::codes;
use crate::{allocator, peers, verbs, window};
use std::ffi::{c_char, c_int};

/// A few words for a code. `mrcache_last_error` says more.
///
/// Ownership: the text is static, and never null.
/// Threads: any, and signal handlers.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_strerror(code: c_int) -> *const c_char {
    let all =
        [codes::MEANINGS, verbs::MEANINGS, window::MEANINGS, peers::MEANINGS, allocator::MEANINGS];
    let found = all.into_iter().flatten().find(|(known, _)| *known == code);
    found.map_or(c"unknown error code", |(_, text)| text).as_ptr()
}
