//! The calls on a window that involve no other rank's help.

use super::collective::{Window, mrcache_window_t};
use crate::boundary::args::{self, borrow, output};
use crate::boundary::codes::MRCACHE_ERR_BAD_ARGUMENT;
use crate::boundary::error::{Failure, guard};
use crate::cache::handle::{lend, mrcache_handle_t};
use crate::cache::options::acquire_options;
use crate::location::MRCACHE_MEMORY_UNKNOWN;
use crate::registrar::any::AnyRegistrar;
use crate::registrar::any::deregistering;
use mrcache_window::{DynamicWindow, FixedWindow};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

fn bad(text: &str) -> Failure {
    Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text)
}

fn index(rank: c_int) -> Result<usize, Failure> {
    rank.try_into().map_err(|_| bad("`rank` is negative"))
}

impl mrcache_window_t {
    fn fixed(&self) -> Result<&FixedWindow<AnyRegistrar>, Failure> {
        match self.get()? {
            Window::Fixed(window) => Ok(window),
            Window::Dynamic(_) => Err(bad("this call is for fixed windows, and this is dynamic")),
        }
    }

    fn dynamic(&self) -> Result<&DynamicWindow<AnyRegistrar>, Failure> {
        match self.get()? {
            Window::Dynamic(window) => Ok(window),
            Window::Fixed(_) => Err(bad("this call is for dynamic windows, and this is fixed")),
        }
    }
}

/// Gives the remote address and key of `len` bytes on `rank`. In a fixed window `place` is an
/// offset. In a dynamic one it is an address on that rank, the bytes must lie in one attached
/// region, and the rank's table is read one-sidedly. On failure both results are 0.
///
/// Ownership: the key is valid until its region is detached or its window freed.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_resolve(
    window: *const mrcache_window_t,
    rank: c_int,
    place: u64,
    len: u64,
    addr: *mut u64,
    key: *mut u64,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (addr, key, window) =
            unsafe { (output(addr, "addr", 0), output(key, "key", 0), borrow(window, "window")) };
        let (addr, key, window) = (addr?, key?, window?);
        let remote = match window.get()? {
            Window::Fixed(window) => window.resolve(index(rank)?, place, len),
            Window::Dynamic(window) => window.resolve(index(rank)?, place, len),
        }?;
        (*addr, *key) = (remote.addr(), remote.key());
        Ok(())
    })
}

/// Lets the peers of a dynamic window resolve `len` bytes at `addr`, which overlap no attached
/// region. With `flags` 0 the key comes from the cache: it may reach more than the region, and
/// outlast the detach. With MRCACHE_ACQUIRE_UNCACHED it is exact, and the detach revokes it.
///
/// Ownership: the memory stays the caller's. The window holds its registration.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_attach(
    window: *mut mrcache_window_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    flags: u32,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let window = unsafe { borrow(window, "window") }?.dynamic()?;
        let options = acquire_options(flags, MRCACHE_MEMORY_UNKNOWN)?;
        Ok(window.attach_with(addr as usize, len, args::access(access)?, options)?)
    })
}

/// Withdraws the region that starts at `addr`, even if its deregistration then fails. No lookup
/// that begins afterwards finds it. Peers must have finished with what they resolved earlier.
///
/// Ownership: the memory stays the caller's.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_detach(
    window: *mut mrcache_window_t,
    addr: *const c_void,
) -> c_int {
    deregistering(|| {
        // SAFETY: the header's rules.
        guard(|| Ok(unsafe { borrow(window, "window") }?.dynamic()?.detach(addr as usize)?))
    })
}

/// Gives the address of this rank's memory in a fixed window, or null if it has none.
///
/// Ownership: allocated memory stays the window's.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_base(
    window: *const mrcache_window_t,
    base: *mut *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (base, window) =
            unsafe { (output(base, "base", null_mut())?, borrow(window, "window")?) };
        *base = window.fixed()?.local().start() as *mut c_void;
        Ok(())
    })
}

/// Gives the number of bytes that `rank` has in a fixed window.
///
/// Ownership: nothing is kept.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_len(
    window: *const mrcache_window_t,
    rank: c_int,
    len: *mut u64,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (len, window) = unsafe { (output(len, "len", 0)?, borrow(window, "window")?) };
        *len = window.fixed()?.len_of(index(rank)?)?;
        Ok(())
    })
}

/// Gives a handle on this rank's memory in a fixed window, for its local key; null if it has none.
///
/// Ownership: release the handle once. Until then the registration lasts, even past the window.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_handle(
    window: *const mrcache_window_t,
    handle: *mut *mut mrcache_handle_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, window) =
            unsafe { (output(handle, "handle", null_mut())?, borrow(window, "window")?) };
        *handle = window.fixed()?.handle().cloned().map_or(null_mut(), lend);
        Ok(())
    })
}
