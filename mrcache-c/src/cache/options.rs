//! The flags and options of a request, and reading them.

use crate::boundary::args::{Growable, read_struct};
use crate::boundary::codes::MRCACHE_ERR_BAD_ARGUMENT;
use crate::boundary::error::Failure;
use crate::location::{MRCACHE_MEMORY_PINNED_HOST, stated_kind};
use mrcache::AcquireOptions;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;

/// Registers exactly the given bytes, for this request alone: for a key that goes to a peer who
/// must see no more. The last release deregisters at once.
pub const MRCACHE_ACQUIRE_UNCACHED: u32 = 1;

/// The memory is of the stated kind, on a device, and you pass each free of it to `mrcache_report`
/// before the address can be reused. It is then cached with no monitor, and no driver is asked about
/// it. A free that is not reported leaves a stale entry.
pub const MRCACHE_ACQUIRE_REPORTED: u32 = 4;
/// Beside MRCACHE_ACQUIRE_REPORTED, the flags have the device's ordinal, shifted left by this.
pub const MRCACHE_ACQUIRE_DEVICE_SHIFT: u32 = 16;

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

#[inline(always)]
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

/// # Safety
/// `options` is null or keeps the header's rules, and its descriptor outlasts the result.
#[inline(always)]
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

/// What a hit needs of these options, if there is no flag and the kind is not a device's.
#[inline(always)]
pub(super) fn usual_options(flags: u32, kind: u32, tag: u64) -> Option<AcquireOptions> {
    (flags == 0 && kind <= MRCACHE_MEMORY_PINNED_HOST).then(|| AcquireOptions::new().tag(tag))
}

/// What a quick hit needs of the options, unless they are unusual or wrong.
///
/// # Safety
/// `options` is null or keeps the header's rules.
#[inline(always)]
pub(super) unsafe fn read_usual(
    options: *const mrcache_acquire_options_t,
) -> Option<AcquireOptions> {
    if options.is_null() {
        return Some(AcquireOptions::new());
    }
    // SAFETY: the caller's promise, and the rest is read only if the struct has it.
    unsafe {
        let is_whole = (*options).struct_size == size_of::<mrcache_acquire_options_t>();
        is_whole.then(|| usual_options((*options).flags, (*options).kind, (*options).tag))?
    }
}
