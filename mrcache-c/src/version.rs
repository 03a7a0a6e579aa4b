//! The version.

use std::ffi::c_char;

/// The header's major version.
pub const MRCACHE_VERSION_MAJOR: u32 = 0;
/// The header's minor version.
pub const MRCACHE_VERSION_MINOR: u32 = 1;
/// The header's patch level.
pub const MRCACHE_VERSION_PATCH: u32 = 1;

/// The version of the library that is running, such as "0.1.0".
///
/// Ownership: the text is static.
/// Threads: any, and signal handlers.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
