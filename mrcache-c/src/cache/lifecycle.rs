//! Opening, cleaning and closing a cache.

use crate::boundary::args::{borrow, output, reach, write_text};
use crate::boundary::codes::MRCACHE_ERR_BAD_OPTION;
use crate::boundary::error::{Failure, guard, guard_void};
use crate::boundary::reserve::with_reserve;
use crate::registrar::any::{AnyRegistrar, deregistering};
use crate::registrar::callbacks::{Callbacks, mrcache_registrar_t};
use mrcache::{Cache, Config};
use mrcache_process::heap::joined;
use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::slice;
use std::sync::Arc;

/// A pointer to one comes from `Arc::into_raw`.
/// cbindgen:ignore
pub type mrcache_t = Cache<AnyRegistrar>;

const MAX_OPTIONS_LEN: usize = 4096;

/// The environment, overridden by `options`.
///
/// # Safety
/// `options` is null or a C string.
pub(crate) unsafe fn config(options: *const c_char) -> Result<Config, Failure> {
    let config = Config::from_env()?;
    if options.is_null() {
        return Ok(config);
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe {
        slice::from_raw_parts(options.cast(), libc::strnlen(options, MAX_OPTIONS_LEN + 1))
    };
    if bytes.len() > MAX_OPTIONS_LEN {
        let text = format_args!("the options are longer than {MAX_OPTIONS_LEN} bytes");
        return Err(Failure::new(MRCACHE_ERR_BAD_OPTION, text));
    }
    let options = str::from_utf8(bytes).map_err(|error| {
        let text = format_args!("the options are not UTF-8 from byte {}", error.valid_up_to());
        Failure::new(MRCACHE_ERR_BAD_OPTION, text)
    })?;
    Ok(config.with_options(options)?)
}

/// Opens a cache for `mrcache_close` to close.
///
/// # Safety
/// `options` is null or a C string.
pub(crate) unsafe fn open(
    registrar: AnyRegistrar,
    options: *const c_char,
) -> Result<*mut mrcache_t, Failure> {
    // SAFETY: the caller's promise.
    let config = unsafe { config(options) }?;
    let cache = Cache::new(registrar, config)?;
    Ok(Arc::into_raw(with_reserve(|| Arc::new(cache))?).cast_mut())
}

/// The caller's cache, which stays open for as long as the result is kept.
///
/// # Safety
/// `cache` is null or open.
pub(crate) unsafe fn share(cache: *const mrcache_t) -> Result<Arc<mrcache_t>, Failure> {
    // SAFETY: it came from `Arc::into_raw`, and the caller's count keeps it alive.
    unsafe {
        borrow(cache, "cache")?;
        Ok(Arc::clone(&ManuallyDrop::new(Arc::from_raw(cache))))
    }
}

/// Starts the chosen monitors, and opens an empty cache. On failure `*cache` is null.
///
/// `options` is null or "key=value,key=value", in at most 4096 bytes. It overrides the
/// environment's MRCACHE_KEY variables, but "key?=value" is a default that yields to them.
/// The keys are `monitors`, `max_entries`, `max_bytes`,
/// `rights`, `fork`, `background`, `huge_pages`, `whole_allocations`,
/// `trust_files` and `strict`.
///
/// Ownership: the struct is copied. Its `context` must last until `destroy`, which is not called
/// if this fails. Pass the cache to `mrcache_close`, or just exit.
/// Threads: any. It reads the environment, so no thread may be changing that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_open(
    registrar: *const mrcache_registrar_t,
    options: *const c_char,
    cache: *mut *mut mrcache_t,
) -> c_int {
    // SAFETY: the header's rules; `open` returns a live cache.
    guard(|| unsafe {
        let cache = output(cache, "cache", null_mut())?;
        *cache = open(AnyRegistrar::new(Callbacks::new(registrar)?)?, options)?;
        (**cache).registrar().downcast().inspect(|ours| Callbacks::adopt_context(ours));
        Ok(())
    })
}

/// Closes the cache, and deregisters all that no handle holds before it returns. Handles stay
/// valid: the release of the last one deregisters the rest and calls `destroy`. Null does nothing.
/// If dynamic windows are using the cache, all this waits until the last of them goes.
///
/// Ownership: takes the cache.
/// Threads: any, once no other call on this cache is running. Not from its own registrar.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_close(cache: *mut mrcache_t) {
    if !cache.is_null() {
        // SAFETY: it came from `Arc::into_raw`, and the caller gives up its count.
        deregistering(|| guard_void(|| drop(unsafe { Arc::from_raw(cache) })));
    }
}

/// Retires every entry, and deregisters those that no handle holds before it returns.
/// It goes on after a failure, and returns the first.
///
/// Ownership: handles stay valid.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_flush(cache: *mut mrcache_t) -> c_int {
    // SAFETY: the header's rules.
    deregistering(|| guard(|| Ok(unsafe { borrow(cache, "cache") }?.flush()?)))
}

/// Deregisters the retired entries that no handle holds. With `background=off`, call it regularly.
/// It goes on after a failure, and returns the first.
///
/// Ownership: handles stay valid.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_reclaim(cache: *mut mrcache_t) -> c_int {
    // SAFETY: the header's rules.
    deregistering(|| guard(|| Ok(unsafe { borrow(cache, "cache") }?.reclaim()?)))
}

/// Retires this cache's entries that overlap the range, for a change that no monitor can see.
/// A range that would wrap ends with the address space, so (NULL, SIZE_MAX) means everything.
///
/// Ownership: handles stay valid.
/// Threads: any. Unless `cache` is null, also inside an allocator or a signal handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_invalidate(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        unsafe { borrow(cache, "cache") }?.invalidate(reach(addr, len));
        Ok(())
    })
}

/// Writes the names of the monitors that the cache is using now, joined by "+", or "none".
///
/// Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_monitors(
    cache: *mut mrcache_t,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let cache = borrow(cache, "cache")?;
        match cache.monitors().next() {
            Some(_) => write_text(buffer, size, joined(|| cache.monitors(), "+")),
            None => write_text(buffer, size, "none"),
        }
    })
}

/// Writes every option of the cache with its value, in the form that `mrcache_open` reads.
///
/// Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_options(
    cache: *mut mrcache_t,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { write_text(buffer, size, borrow(cache, "cache")?.config()) })
}
