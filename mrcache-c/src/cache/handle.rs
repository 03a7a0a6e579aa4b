//! Acquiring, reading and releasing handles.

use super::counters::reason_number;
use super::hit;
use super::lifecycle::mrcache_t;
use crate::boundary::args::{Growable, null, output, write_struct, write_text};
use crate::boundary::codes::{MRCACHE_ERR_BAD_ARGUMENT, MRCACHE_OK};
use crate::boundary::error::{Failure, guard, guard_void};
use crate::boundary::sanitizer;
use crate::location::{kind_and_device, stated_kind};
use crate::registrar::any::{AnyKey, AnyRegistrar};
use mrcache::AcquireOptions;
use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

/// Never dereferenced: the pointer is the word of `Handle::into_raw`.
pub enum mrcache_handle_t {}

/// cbindgen:ignore
pub(crate) type Handle = mrcache::Handle<AnyRegistrar>;

/// Registers exactly the given bytes, for this request alone: for a key that goes to a peer who
/// must see no more. The last release deregisters at once.
pub const MRCACHE_ACQUIRE_UNCACHED: u32 = 1;

/// The memory is of the stated kind, on a device, and you pass each free of it to `mrcache_report`
/// before the address can be reused. It is then cached with no monitor, and no driver is asked about
/// it. A free that is not reported leaves a stale entry.
pub const MRCACHE_ACQUIRE_REPORTED: u32 = 4;
/// Beside MRCACHE_ACQUIRE_REPORTED, the flags have the device's ordinal, shifted left by this.
pub const MRCACHE_ACQUIRE_DEVICE_SHIFT: u32 = 16;

pub(crate) fn acquire_options(flags: u32, kind: u32) -> Result<AcquireOptions, Failure> {
    let bad = |text: std::fmt::Arguments<'_>| Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
    let (options, device) = (AcquireOptions::new(), flags >> MRCACHE_ACQUIRE_DEVICE_SHIFT);
    let reported = MRCACHE_ACQUIRE_REPORTED | device << MRCACHE_ACQUIRE_DEVICE_SHIFT;
    let options = match (flags & !MRCACHE_ACQUIRE_UNCACHED, stated_kind(kind)?) {
        (0, kind) => kind.map_or(options, |kind| options.kind(kind)),
        (rest, _) if rest != reported => {
            return bad(format_args!(
                "the flags {flags:#x} have a bit that is no MRCACHE_ACQUIRE_"
            ));
        }
        (_, Some(kind)) if !kind.is_host() => options.reported_device(kind, device),
        _ => return bad(format_args!("MRCACHE_ACQUIRE_REPORTED needs the kind of a device")),
    };
    Ok(if flags & MRCACHE_ACQUIRE_UNCACHED == 0 { options } else { options.uncached() })
}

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
        if hit::quickly(cache, addr, len, access, hit::usual_options(flags, kind, 0), handle) {
            return MRCACHE_OK;
        }
        hit::acquire_with_slowly(cache, addr, len, access, flags, kind, handle)
    }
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
