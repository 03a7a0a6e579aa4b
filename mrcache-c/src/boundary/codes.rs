//! The result codes. A number is never changed or reused. These run from -1 to -99.

use mrcache::ErrorKind;
use std::ffi::{CStr, c_int};

/// Success.
pub const MRCACHE_OK: c_int = 0;
/// A pointer argument, or a required callback, is null.
pub const MRCACHE_ERR_NULL_ARGUMENT: c_int = -1;
/// An argument has a value that the function does not take.
pub const MRCACHE_ERR_BAD_ARGUMENT: c_int = -2;
/// A struct is too short, or sets fields that this library does not know.
pub const MRCACHE_ERR_STRUCT_SIZE: c_int = -3;
/// The access rights have an unknown bit.
pub const MRCACHE_ERR_BAD_ACCESS: c_int = -4;
/// The text does not fit the buffer.
pub const MRCACHE_ERR_TRUNCATED: c_int = -5;
/// The library has met a bug of its own.
pub const MRCACHE_ERR_INTERNAL: c_int = -6;
/// The request has no bytes.
pub const MRCACHE_ERR_ZERO_LENGTH: c_int = -7;
/// The range runs past the end of the address space.
pub const MRCACHE_ERR_RANGE_WRAPS: c_int = -8;
/// The request starts at address zero.
pub const MRCACHE_ERR_NULL_ADDRESS: c_int = -9;
/// Part of the range is not mapped.
pub const MRCACHE_ERR_UNMAPPED: c_int = -10;
/// The memory is read-only or inaccessible.
pub const MRCACHE_ERR_PROTECTED: c_int = -11;
/// Pinning would exceed RLIMIT_MEMLOCK.
pub const MRCACHE_ERR_LOCK_LIMIT: c_int = -12;
/// The registrar is out of memory or slots.
pub const MRCACHE_ERR_REGISTRAR_FULL: c_int = -13;
/// The registrar failed.
pub const MRCACHE_ERR_REGISTRAR_FAILED: c_int = -14;
/// An option has an unknown key or a bad value.
pub const MRCACHE_ERR_BAD_OPTION: c_int = -15;
/// A monitor that was asked for cannot start.
pub const MRCACHE_ERR_MONITOR_UNAVAILABLE: c_int = -16;
/// The memory migrates between host and device.
pub const MRCACHE_ERR_MANAGED_MEMORY: c_int = -17;
/// The memory is not of the stated kind, or its driver cannot answer.
pub const MRCACHE_ERR_DEVICE: c_int = -18;
/// The object belongs to the parent of this forked process.
pub const MRCACHE_ERR_FORKED: c_int = -19;
/// The cache or another handle still has the registration.
pub const MRCACHE_ERR_STILL_HELD: c_int = -20;
/// The system denied the library memory or a thread.
pub const MRCACHE_ERR_SYSTEM: c_int = -21;
/// The request is longer than the largest registration that the registrar declares.
pub const MRCACHE_ERR_TOO_LARGE: c_int = -22;
/// The cache was closed before a request in the background had begun.
pub const MRCACHE_ERR_CLOSED: c_int = -23;

/// A code, and what `mrcache_strerror` says of it.
pub(crate) type Meaning = (c_int, &'static CStr);

pub(crate) const MEANINGS: &[Meaning] = &[
    (MRCACHE_OK, c"success"),
    (MRCACHE_ERR_NULL_ARGUMENT, c"null argument"),
    (MRCACHE_ERR_BAD_ARGUMENT, c"bad argument"),
    (MRCACHE_ERR_STRUCT_SIZE, c"bad struct size"),
    (MRCACHE_ERR_BAD_ACCESS, c"unknown access bit"),
    (MRCACHE_ERR_TRUNCATED, c"buffer too small"),
    (MRCACHE_ERR_INTERNAL, c"internal error"),
    (MRCACHE_ERR_ZERO_LENGTH, c"zero length"),
    (MRCACHE_ERR_RANGE_WRAPS, c"range wraps"),
    (MRCACHE_ERR_NULL_ADDRESS, c"null address"),
    (MRCACHE_ERR_UNMAPPED, c"memory not mapped"),
    (MRCACHE_ERR_PROTECTED, c"memory protected"),
    (MRCACHE_ERR_LOCK_LIMIT, c"lock limit reached"),
    (MRCACHE_ERR_REGISTRAR_FULL, c"registrar full"),
    (MRCACHE_ERR_REGISTRAR_FAILED, c"registrar failed"),
    (MRCACHE_ERR_BAD_OPTION, c"bad option"),
    (MRCACHE_ERR_MONITOR_UNAVAILABLE, c"monitor unavailable"),
    (MRCACHE_ERR_MANAGED_MEMORY, c"managed memory"),
    (MRCACHE_ERR_DEVICE, c"device error"),
    (MRCACHE_ERR_FORKED, c"process has forked"),
    (MRCACHE_ERR_STILL_HELD, c"registration still held"),
    (MRCACHE_ERR_SYSTEM, c"system resource denied"),
    (MRCACHE_ERR_TOO_LARGE, c"request too large"),
    (MRCACHE_ERR_CLOSED, c"cache closed"),
];

pub(crate) fn code_of(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::ZeroLength => MRCACHE_ERR_ZERO_LENGTH,
        ErrorKind::RangeWraps => MRCACHE_ERR_RANGE_WRAPS,
        ErrorKind::NullAddress => MRCACHE_ERR_NULL_ADDRESS,
        ErrorKind::Unmapped => MRCACHE_ERR_UNMAPPED,
        ErrorKind::Protected => MRCACHE_ERR_PROTECTED,
        ErrorKind::LockLimit => MRCACHE_ERR_LOCK_LIMIT,
        ErrorKind::RegistrarFull => MRCACHE_ERR_REGISTRAR_FULL,
        ErrorKind::RegistrarFailed => MRCACHE_ERR_REGISTRAR_FAILED,
        ErrorKind::BadOption => MRCACHE_ERR_BAD_OPTION,
        ErrorKind::MonitorUnavailable => MRCACHE_ERR_MONITOR_UNAVAILABLE,
        ErrorKind::ManagedMemory => MRCACHE_ERR_MANAGED_MEMORY,
        ErrorKind::Device => MRCACHE_ERR_DEVICE,
        ErrorKind::Forked => MRCACHE_ERR_FORKED,
        ErrorKind::StillHeld => MRCACHE_ERR_STILL_HELD,
        ErrorKind::System => MRCACHE_ERR_SYSTEM,
        ErrorKind::TooLarge => MRCACHE_ERR_TOO_LARGE,
        ErrorKind::Closed => MRCACHE_ERR_CLOSED,
        // Only the library's own registrars can panic.
        _ => MRCACHE_ERR_INTERNAL,
    }
}
