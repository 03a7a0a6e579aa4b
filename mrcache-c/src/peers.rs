//! The other patchers in the process, and feeding UCX and libfabric.

use crate::boundary::args::write_text;
use crate::boundary::codes::Meaning;
use crate::boundary::error::{Failure, guard};
use crate::cache::lifecycle::config;
use std::ffi::{c_char, c_int};
use std::fmt;

/// UCX or libfabric cannot be loaded or fed. It keeps its own monitor, and may stay loaded.
pub const MRCACHE_ERR_PEER: c_int = -300;

/// This module's codes, which run from -300 to -399.
pub(crate) const MEANINGS: &[Meaning] = &[(MRCACHE_ERR_PEER, c"peer cannot be fed")];

/// Writes a line for each other library that diverts libc's memory functions right now, or an
/// empty string. A line starts with "UCX", "libfabric", "Open MPI", "another mrcache" or "unknown",
/// goes on with the library's path and the functions that it holds, and ends with a newline.
///
/// Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_patchers(buffer: *mut c_char, size: usize) -> c_int {
    guard(|| {
        let found = mrcache_peers::patchers();
        let found = found.map_err(|cause| Failure::system("look for patchers", &cause))?;
        let lines = fmt::from_fn(|f| found.iter().try_for_each(|patcher| writeln!(f, "{patcher}")));
        // SAFETY: the header's rules.
        unsafe { write_text(buffer, size, lines) }
    })
}

/// Reports every change that `memhooks` hears to UCX's registration caches, from now on. Call it
/// before UCX makes a context. It loads libucs.so.0 unless the process has it.
///
/// UCX's locks are then taken inside `munmap` and `free`, as under its own hooks. That is outside
/// the promise that no monitor takes part in a lock cycle.
///
/// Ownership: the feed lasts as long as the process. A further call checks the hooks again.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_feed_ucx() -> c_int {
    guard(|| mrcache_peers::feed_ucx().map_err(|why| Failure::new(MRCACHE_ERR_PEER, why)))
}

/// Makes our monitors the monitor of libfabric's registration caches. Call it before the first
/// domain is opened. It loads libfabric.so.1 unless the process has it.
///
/// `options` is as for `mrcache_open`, but its limits do not matter. libfabric's locks are then
/// taken on a thread of ours, which is outside the promise that no monitor takes part in a lock
/// cycle. The TID cache of the `opx` provider can go stale when fed: set FI_OPX_TID_DISABLE=1.
///
/// Ownership: the feed lasts as long as the process. After a success a further call does nothing.
/// Threads: any, while no other is opening a domain or changing the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_feed_libfabric(options: *const c_char) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let config = unsafe { config(options) }?;
        mrcache_peers::feed_libfabric(&config).map_err(|why| Failure::new(MRCACHE_ERR_PEER, why))
    })
}
