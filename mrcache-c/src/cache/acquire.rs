//! Acquiring handles.

use super::handle::mrcache_handle_t;
use super::hit;
use super::lifecycle::mrcache_t;
use super::options::usual_options;
use crate::boundary::codes::MRCACHE_OK;
use mrcache::AcquireOptions;
use std::ffi::{c_int, c_void};

/// Gets a handle on a registration that covers `len` bytes of host or device memory at `addr`,
/// and perhaps more, with the MRCACHE_ACCESS_ bits in `access`. Under `rights=any` it may have more,
/// but a request that names remote rights gets exactly those. Memory that cannot be watched is
/// registered for this request alone. On failure `*handle` is null.
///
/// Ownership: release the handle once. It may outlive its thread and its cache, and its
/// registration stays valid whatever is freed meanwhile.
/// Threads: any. A miss calls the registrar on this thread. With `background=off` a hit may do so
/// too, to deregister.
/// cbindgen:prefix=MRCACHE_HOT_
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_acquire(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    handle: *mut *mut mrcache_handle_t,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        if hit::quickly(cache, addr, len, access, Some(AcquireOptions::new()), handle) {
            return MRCACHE_OK;
        }
        hit::plain_slowly(cache, addr, len, access, handle)
    }
}

/// As `mrcache_acquire`, with MRCACHE_ACQUIRE_ bits in `flags`, and an MRCACHE_MEMORY_ `kind`.
/// Both may be 0. Host memory is taken on trust, which spares a miss its calls to the GPU drivers.
/// For a device kind, an error says what is missing.
///
/// Ownership and threads: as `mrcache_acquire`.
/// cbindgen:prefix=MRCACHE_HOT_
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_acquire_with(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    flags: u32,
    kind: u32,
    handle: *mut *mut mrcache_handle_t,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        if hit::quickly(cache, addr, len, access, usual_options(flags, kind, 0), handle) {
            return MRCACHE_OK;
        }
        hit::acquire_with_slowly(cache, addr, len, access, flags, kind, handle)
    }
}
