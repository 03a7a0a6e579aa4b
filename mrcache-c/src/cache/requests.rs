//! The calls with which a transport replaces a cache of its own: requests with options, lookups
//! that register nothing, one handle for each registration, and eviction on demand.

use super::handle::{lend, mrcache_handle_t, view};
use super::hit;
use super::lifecycle::mrcache_t;
use super::options::{mrcache_acquire_options_t, read_usual};
use crate::boundary::args::{borrow, output};
use crate::boundary::codes::MRCACHE_OK;
use crate::boundary::error::guard;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

/// As `mrcache_acquire`, with any of the options. `options` may be null.
///
/// Ownership: as `mrcache_acquire`. The options are not kept.
/// Threads: as `mrcache_acquire`.
/// cbindgen:prefix=MRCACHE_HOT_
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_acquire_with_options(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const mrcache_acquire_options_t,
    handle: *mut *mut mrcache_handle_t,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        if hit::quickly(cache, addr, len, access, read_usual(options), handle) {
            return MRCACHE_OK;
        }
        hit::acquire_slowly(cache, addr, len, access, options, handle)
    }
}

/// As `mrcache_acquire_with_options` if that would be a hit. Otherwise it registers nothing, counts
/// no miss, and succeeds with a null `*handle`.
///
/// Ownership: as `mrcache_acquire`. The options are not kept.
/// Threads: any. It does not wait for a registration that another thread is making.
/// cbindgen:prefix=MRCACHE_HOT_
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_find(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const mrcache_acquire_options_t,
    handle: *mut *mut mrcache_handle_t,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        if hit::quickly(cache, addr, len, access, read_usual(options), handle) {
            return MRCACHE_OK;
        }
        hit::find_slowly(cache, addr, len, access, options, handle)
    }
}

/// Exchanges a handle for the one pointer that all the handles of its registration are exchanged
/// for. A caller may keep that one pointer, and release it once for each handle that it stands for.
/// It is quickest straight after the hit, and where the same thread releases the handle. Otherwise
/// such handles share a count, at two atomic instructions more. Null gives null.
///
/// Ownership: takes the handle, and gives one.
/// Threads: any.
/// cbindgen:prefix=MRCACHE_HOT_
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_canonical(handle: *mut mrcache_handle_t) -> *mut mrcache_handle_t {
    // SAFETY: the header's rules. The exchange calls no registrar, and has nothing that could panic.
    unsafe { view(handle) }.map_or(null_mut(), |it| lend(ManuallyDrop::into_inner(it).canonical()))
}

/// Deregisters one entry that no handle holds. A retired entry goes first, and otherwise the one
/// that the cache would evict next. `*evicted` becomes 1 if there was one, and 0 if not or on failure.
///
/// Ownership: handles stay valid.
/// Threads: any. It calls the registrar on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_evict(cache: *mut mrcache_t, evicted: *mut c_int) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (evicted, cache) = unsafe { (output(evicted, "evicted", 0)?, borrow(cache, "cache")?) };
        *evicted = cache.evict()?.into();
        Ok(())
    })
}
