//! Reading and releasing handles.

use super::counters::reason_number;
use crate::boundary::args::{Growable, null, output, write_struct, write_text};
use crate::boundary::error::{Failure, guard, guard_void};
use crate::boundary::sanitizer;
use crate::location::kind_and_device;
use crate::registrar::any::{AnyKey, AnyRegistrar};
use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

/// Never dereferenced: the pointer is the word of `Handle::into_raw`.
pub enum mrcache_handle_t {}

/// cbindgen:ignore
pub(crate) type Handle = mrcache::Handle<AnyRegistrar>;

/// What a handle holds.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mrcache_handle_info_t {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The first byte that the registration covers, and so that its key exposes.
    pub addr: *mut c_void,
    /// The number of bytes that it covers.
    pub len: usize,
    /// MRCACHE_ACCESS_ bits.
    pub access: u32,
    /// An MRCACHE_MEMORY_ kind.
    pub kind: u32,
    /// The driver's ordinal of the device, or -1 for host memory.
    pub device: i32,
    /// An MRCACHE_UNCACHED_ reason if the cache will not keep it, or else 0.
    pub uncached: u32,
    /// 1 if it was cached and serves no new request. It is still valid, unless inherited by a fork.
    pub retired: u32,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: a size, a pointer and integers that fill whole words.
unsafe impl Growable for mrcache_handle_info_t {
    const MIN_SIZE: usize = std::mem::offset_of!(Self, reserved) + size_of::<u32>();
}

#[inline]
pub(crate) fn lend(handle: Handle) -> *mut mrcache_handle_t {
    handle.into_raw() as *mut mrcache_handle_t
}

/// The caller's handle, which stays the caller's.
///
/// # Safety
/// `handle` is null or has not been released.
#[inline]
pub(super) unsafe fn view(handle: *const mrcache_handle_t) -> Option<ManuallyDrop<Handle>> {
    // SAFETY: it came from `lend`, and this copy is not dropped.
    (!handle.is_null()).then(|| ManuallyDrop::new(unsafe { Handle::from_raw(handle as u64) }))
}

/// As `view`, for a function that returns a code.
///
/// # Safety
/// `handle` is null or has not been released.
#[inline]
pub(crate) unsafe fn borrow_handle(
    handle: *const mrcache_handle_t,
) -> Result<ManuallyDrop<Handle>, Failure> {
    // SAFETY: the caller's promise.
    unsafe { view(handle) }.ok_or_else(|| null("handle"))
}

/// The key that the registrar made, or null for a null handle.
///
/// Ownership: the registrar's. It is valid until the handle is released.
/// Threads: any, and signal handlers.
/// cbindgen:prefix=MRCACHE_HOT_
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_key(handle: *const mrcache_handle_t) -> *mut c_void {
    // SAFETY: the header's rules.
    unsafe { view(handle) }.map_or(null_mut(), |handle| handle.key().pointer())
}

/// Lets go of a handle. It may call the registrar, if the registration is uncached or the cache
/// is closed or has no background thread. Null does nothing.
///
/// Ownership: takes the handle.
/// Threads: any, not only the one that acquired it.
/// cbindgen:prefix=MRCACHE_HOT_
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_release(handle: *mut mrcache_handle_t) {
    // SAFETY: the header's rules.
    unsafe {
        let Some(held) = view(handle) else { return };
        if sanitizer::is_present() {
            return release_slowly(handle);
        }
        if let Some(rest) = ManuallyDrop::into_inner(held).release_quickly() {
            release_slowly(rest as *mut mrcache_handle_t);
        }
    }
}

/// The rest of `mrcache_release`. It cannot unwind, so that function jumps here and needs no frame.
#[cold]
#[inline(never)]
unsafe extern "C" fn release_slowly(handle: *mut mrcache_handle_t) {
    // SAFETY: it is a handle, or what a quick release has left of one, and never null.
    let handle = unsafe { Handle::from_raw(handle as u64) };
    AnyKey::finish_using(|| handle.key());
    guard_void(|| drop(handle));
}

/// Releases the last handle of an uncached registration, and says whether it was deregistered.
/// Any other handle gives MRCACHE_ERR_STILL_HELD, and its key goes on working.
///
/// Ownership: takes the handle, also on failure.
/// Threads: any. It calls the registrar on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_revoke(handle: *mut mrcache_handle_t) -> c_int {
    // SAFETY: the header's rules.
    guard(|| Ok(ManuallyDrop::into_inner(unsafe { borrow_handle(handle) }?).revoke()?))
}

/// Gets another handle on the same registration. On failure `*clone` is null.
///
/// Ownership: release each of the two once.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_clone(
    handle: *const mrcache_handle_t,
    clone: *mut *mut mrcache_handle_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (clone, handle) =
            unsafe { (output(clone, "clone", null_mut())?, borrow_handle(handle)?) };
        *clone = lend(Handle::clone(&handle));
        Ok(())
    })
}

/// Describes a handle's registration.
///
/// Ownership: fills the caller's struct.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_handle_info(
    handle: *const mrcache_handle_t,
    info: *mut mrcache_handle_info_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let handle = unsafe { borrow_handle(handle) }?;
        let (kind, device) = kind_and_device(handle.location());
        let value = mrcache_handle_info_t {
            struct_size: 0,
            addr: handle.range().start() as *mut c_void,
            len: handle.range().len(),
            access: handle.access().bits(),
            kind,
            device,
            uncached: handle.uncached().map_or(0, |why| reason_number(why.reason())),
            retired: handle.is_retired().into(),
            reserved: 0,
        };
        // SAFETY: the header's rules.
        unsafe { write_struct(info, "info", value) }
    })
}

/// Writes why the cache will not keep the handle's registration, or "" if it is cached.
///
/// Ownership: the caller's `size` bytes get a C string, also with MRCACHE_ERR_TRUNCATED.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_why_uncached(
    handle: *const mrcache_handle_t,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        write_text(buffer, size, borrow_handle(handle)?.uncached().map_or("", |why| why.detail()))
    })
}
