//! The two halves of each call that may hit.
//!
//! The first calls nothing. The second has the same arguments and cannot unwind, so the call jumps
//! there and needs no frame. What the first half still holds travels in the caller's `*handle`.

use super::handle::{lend, mrcache_handle_t};
use super::lifecycle::mrcache_t;
use super::options::{acquire_options, mrcache_acquire_options_t, read};
use crate::boundary::args::{self, borrow, output};
use crate::boundary::error::{Failure, guard};
use mrcache::{Access, AcquireOptions, Attempt};
use std::ffi::{c_int, c_void};
use std::hint::cold_path;
use std::ptr::null_mut;

type Output = *mut *mut mrcache_handle_t;

/// Returns whether it has hit. If not, the caller must go on to one of the slow halves.
///
/// # Safety
/// The pointers keep the header's rules.
#[inline(always)]
pub(super) unsafe fn quickly(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: Option<AcquireOptions>,
    handle: Output,
) -> bool {
    if handle.is_null() {
        cold_path();
        return false;
    }
    // SAFETY: the caller's promise, and an attempt is one word.
    unsafe {
        let hit = match (cache.as_ref(), Access::from_bits(access), options) {
            (Some(cache), Some(access), Some(options)) => {
                cache.quick_hit(addr as usize, len, access, &options)
            }
            _ => Err(Attempt::default()),
        };
        hit.map(|hit| handle.write(lend(hit)))
            .map_err(|attempt| {
                cold_path();
                handle.cast::<Attempt>().write(attempt);
            })
            .is_ok()
    }
}

/// Checks the arguments, and gives the caller what `go_on` makes of them.
///
/// # Safety
/// The pointers keep the header's rules, and [`quickly`] has just failed on them.
#[inline(always)]
unsafe fn slowly(
    cache: *mut mrcache_t,
    access: u32,
    handle: Output,
    go_on: impl FnOnce(&mrcache_t, Access, Attempt) -> Result<*mut mrcache_handle_t, Failure>,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's promise. An attempt holds something only if all arguments are good.
        let (attempt, handle, cache) = unsafe {
            let attempt = (!handle.is_null()).then(|| handle.cast::<Attempt>().read());
            (attempt, output(handle, "handle", null_mut())?, borrow(cache, "cache")?)
        };
        *handle = go_on(cache, args::access(access)?, attempt.unwrap_or_default())?;
        Ok(())
    })
}

#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn plain_slowly(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    handle: Output,
) -> c_int {
    // SAFETY: as for `slowly`.
    unsafe { acquire_slowly(cache, addr, len, access, std::ptr::null(), handle) }
}

#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn acquire_slowly(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const mrcache_acquire_options_t,
    handle: Output,
) -> c_int {
    // SAFETY: as for `slowly`.
    unsafe {
        slowly(cache, access, handle, |cache, access, attempt| {
            Ok(lend(cache.go_on(addr as usize, len, access, &read(options)?, attempt)?))
        })
    }
}

#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn acquire_with_slowly(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    flags: u32,
    kind: u32,
    handle: Output,
) -> c_int {
    // SAFETY: as for `slowly`.
    unsafe {
        slowly(cache, access, handle, |cache, access, attempt| {
            let options = acquire_options(flags, kind)?;
            Ok(lend(cache.go_on(addr as usize, len, access, &options, attempt)?))
        })
    }
}

#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn find_slowly(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const mrcache_acquire_options_t,
    handle: Output,
) -> c_int {
    // SAFETY: as for `slowly`.
    unsafe {
        slowly(cache, access, handle, |cache, access, attempt| {
            let found =
                cache.go_on_finding(addr as usize, len, access, &read(options)?, attempt)?;
            Ok(found.map_or(null_mut(), lend))
        })
    }
}
