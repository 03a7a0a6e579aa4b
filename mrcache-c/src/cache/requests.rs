//! The calls with which a transport replaces a cache of its own: requests with options, lookups
//! that register nothing, one handle for each registration, and eviction on demand.

use super::handle::{acquire_options, lend, mrcache_handle_t, view};
use super::hit;
use super::lifecycle::mrcache_t;
use crate::boundary::args::{Growable, borrow, output, read_struct};
use crate::boundary::codes::MRCACHE_OK;
use crate::boundary::error::{Failure, guard};
use mrcache::AcquireOptions;
use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, offset_of};
use std::ptr::null_mut;

/// Only in `mrcache_acquire_options_t`: its `dmabuf_fd` and `dmabuf_offset` are set.
pub const MRCACHE_ACQUIRE_DMABUF: u32 = 2;

/// How one request departs from the usual. Zero is the default of each field.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mrcache_acquire_options_t {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// MRCACHE_ACQUIRE_ bits.
    pub flags: u32,
    /// An MRCACHE_MEMORY_ kind, as for `mrcache_acquire_with`.
    pub kind: u32,
    /// Keeps the request apart from those with another tag: they neither serve it nor merge with it.
    /// It might stand for a set of NICs, or for flags. The registrar gets it.
    pub tag: u64,
    /// The registrar gets it if the request misses. It plays no part in finding an entry.
    pub argument: *mut c_void,
    /// Where the request's first byte lies in the dma-buf.
    pub dmabuf_offset: u64,
    /// A dma-buf that has the bytes. It stays yours, and may be closed once the call has returned.
    /// Only a request that names the same dma-buf at the same addresses is served by the entry, so
    /// it is never stale. That costs each request an `fstat`. The entry keeps the memory in use until
    /// it is evicted, or is retired by a monitor, `mrcache_invalidate` or `mrcache_reclaim_freed`.
    pub dmabuf_fd: c_int,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: a size, a pointer and integers that fill whole words.
unsafe impl Growable for mrcache_acquire_options_t {
    const MIN_SIZE: usize = offset_of!(Self, reserved) + size_of::<u32>();
}

/// # Safety
/// `options` is null or keeps the header's rules, and its descriptor outlasts the result.
#[inline]
pub(super) unsafe fn read(
    options: *const mrcache_acquire_options_t,
) -> Result<AcquireOptions, Failure> {
    if options.is_null() {
        return Ok(AcquireOptions::new());
    }
    // SAFETY: the caller's promise.
    let given = unsafe { read_struct(options, "options") }?;
    let options = acquire_options(given.flags & !MRCACHE_ACQUIRE_DMABUF, given.kind)?;
    let options = options.tag(given.tag).argument(given.argument as usize);
    Ok(match given.flags & MRCACHE_ACQUIRE_DMABUF {
        0 => options,
        // SAFETY: the caller's promise.
        _ => unsafe { options.dmabuf(given.dmabuf_fd, given.dmabuf_offset) },
    })
}

/// What a quick hit needs of the options, unless they are unusual or wrong.
///
/// # Safety
/// `options` is null or keeps the header's rules.
#[inline(always)]
unsafe fn read_usual(options: *const mrcache_acquire_options_t) -> Option<AcquireOptions> {
    if options.is_null() {
        return Some(AcquireOptions::new());
    }
    // SAFETY: the caller's promise, and the rest is read only if the struct has it.
    unsafe {
        let is_whole = (*options).struct_size == size_of::<mrcache_acquire_options_t>();
        is_whole.then(|| hit::usual_options((*options).flags, (*options).kind, (*options).tag))?
    }
}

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
