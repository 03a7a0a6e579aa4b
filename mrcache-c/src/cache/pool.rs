//! Registering a pool outright.

use super::handle::{lend, mrcache_handle_t};
use super::lifecycle::mrcache_t;
use super::options::{mrcache_acquire_options_t, read};
use crate::boundary::args::{self, borrow, output};
use crate::boundary::error::guard;
use crate::registrar::any::{AnyKey, AnyRegistrar, deregistering};
use mrcache::Pool;
use mrcache_process::heap;
use std::ffi::{c_int, c_void};
use std::ptr::{self, null, null_mut};

/// A registration that the caller has made outright.
pub struct mrcache_pool_t(Pool<AnyRegistrar>);

/// Registers a pool outright. The caller promises to keep its pages until `mrcache_deregister`.
///
/// Until then it serves every request and `mrcache_find` inside it at the speed of a plain hit, in
/// any kind of memory, with any monitors or none, and whatever the limits. A request must have the
/// pool's tag and dma-buf, if it has those. Under `rights=any` it may ask for any of the pool's
/// rights, and its key then has them all. Under `rights=exact` it must ask for the same. An event on
/// its pages still retires it, as do `mrcache_flush` and `mrcache_invalidate`.
/// `options` may be null. On failure `*pool` is null.
///
/// Ownership: pass the pool to `mrcache_deregister`. It may outlive its cache.
/// Threads: any. It calls the registrar on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_register(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const mrcache_acquire_options_t,
    pool: *mut *mut mrcache_pool_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (pool, cache, options) =
            unsafe { (output(pool, "pool", null_mut())?, borrow(cache, "cache")?, read(options)?) };
        let room = heap::room()?;
        let registered = cache.register(addr as usize, len, args::access(access)?, options)?;
        *pool = Box::into_raw(Box::write(room, mrcache_pool_t(registered)));
        Ok(())
    })
}

/// The pool's handle, for its key and its details. Null gives null.
///
/// Ownership: the pool's, until `mrcache_deregister`. Do not release it.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_pool_handle(
    pool: *const mrcache_pool_t,
) -> *const mrcache_handle_t {
    // SAFETY: the header's rules. `lend` takes the copy of the handle apart, and does not drop it.
    unsafe { pool.as_ref().map_or(null(), |pool| lend(ptr::read(pool.0.handle()))) }
}

/// Ends a pool's service, and deregisters it. If handles still hold it, the result is
/// MRCACHE_ERR_STILL_HELD, and it goes after the last of them. Null does nothing.
/// Like `mrcache_reclaim`, it deregisters the other retired entries too, and returns the first failure.
///
/// Ownership: takes the pool, also on failure.
/// Threads: any. It calls the registrar on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_deregister(pool: *mut mrcache_pool_t) -> c_int {
    // SAFETY: it came from `Box::into_raw`, and the caller gives it up.
    let take = || (!pool.is_null()).then(|| unsafe { Box::from_raw(pool) }.0);
    deregistering(|| {
        guard(|| {
            let Some(pool) = take() else { return Ok(()) };
            AnyKey::finish_using(|| pool.handle().key());
            Ok(pool.deregister()?)
        })
    })
}
