//! The windows' codes, which run from -200 to -299, and the rank that an error is about.

use crate::boundary::codes::*;
use crate::boundary::details;
use crate::boundary::error::Failure;
use mrcache_window::{Error, ErrorKind};
use std::ffi::c_int;

/// A rank reported a failure to `mrcache_window_agree`.
pub const MRCACHE_ERR_WINDOW_RANK_FAILED: c_int = -200;
/// The ranks made different collective calls, or freed different windows.
pub const MRCACHE_ERR_WINDOW_MISMATCH: c_int = -201;
/// A callback of the group failed. Only this rank may know.
pub const MRCACHE_ERR_WINDOW_GROUP: c_int = -202;
/// A one-sided read failed.
pub const MRCACHE_ERR_WINDOW_READ: c_int = -203;
/// No region is attached at the address.
pub const MRCACHE_ERR_WINDOW_NOT_ATTACHED: c_int = -204;
/// The range runs past the end of its region or window.
pub const MRCACHE_ERR_WINDOW_OUT_OF_RANGE: c_int = -205;
/// The range overlaps an attached region.
pub const MRCACHE_ERR_WINDOW_OVERLAP: c_int = -206;
/// The window's table holds as many regions as it can.
pub const MRCACHE_ERR_WINDOW_TABLE_FULL: c_int = -207;
/// The target stayed in the middle of an update until the timeout.
pub const MRCACHE_ERR_WINDOW_BUSY: c_int = -208;
/// The target's table is damaged, or gone.
pub const MRCACHE_ERR_WINDOW_CORRUPT_TABLE: c_int = -209;
/// The target's table has a version that this library cannot read.
pub const MRCACHE_ERR_WINDOW_NEWER_TABLE: c_int = -210;

pub(crate) const MEANINGS: &[Meaning] = &[
    (MRCACHE_ERR_WINDOW_RANK_FAILED, c"a rank failed"),
    (MRCACHE_ERR_WINDOW_MISMATCH, c"collective calls do not match"),
    (MRCACHE_ERR_WINDOW_GROUP, c"group call failed"),
    (MRCACHE_ERR_WINDOW_READ, c"one-sided read failed"),
    (MRCACHE_ERR_WINDOW_NOT_ATTACHED, c"address not attached"),
    (MRCACHE_ERR_WINDOW_OUT_OF_RANGE, c"range outside its region"),
    (MRCACHE_ERR_WINDOW_OVERLAP, c"regions overlap"),
    (MRCACHE_ERR_WINDOW_TABLE_FULL, c"region table full"),
    (MRCACHE_ERR_WINDOW_BUSY, c"target in mid-update"),
    (MRCACHE_ERR_WINDOW_CORRUPT_TABLE, c"region table corrupt"),
    (MRCACHE_ERR_WINDOW_NEWER_TABLE, c"region table too new"),
];

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::BadArgument => MRCACHE_ERR_BAD_ARGUMENT,
            ErrorKind::System => MRCACHE_ERR_SYSTEM,
            ErrorKind::Forked => MRCACHE_ERR_FORKED,
            ErrorKind::Unmapped => MRCACHE_ERR_UNMAPPED,
            ErrorKind::Protected => MRCACHE_ERR_PROTECTED,
            ErrorKind::ManagedMemory => MRCACHE_ERR_MANAGED_MEMORY,
            ErrorKind::Device => MRCACHE_ERR_DEVICE,
            ErrorKind::LockLimit => MRCACHE_ERR_LOCK_LIMIT,
            ErrorKind::RegistrarFull => MRCACHE_ERR_REGISTRAR_FULL,
            ErrorKind::RegistrarFailed => MRCACHE_ERR_REGISTRAR_FAILED,
            ErrorKind::Panicked => MRCACHE_ERR_INTERNAL,
            ErrorKind::Mismatch => MRCACHE_ERR_WINDOW_MISMATCH,
            ErrorKind::Group => MRCACHE_ERR_WINDOW_GROUP,
            ErrorKind::Read => MRCACHE_ERR_WINDOW_READ,
            ErrorKind::NotAttached => MRCACHE_ERR_WINDOW_NOT_ATTACHED,
            ErrorKind::OutOfRange => MRCACHE_ERR_WINDOW_OUT_OF_RANGE,
            ErrorKind::Overlap => MRCACHE_ERR_WINDOW_OVERLAP,
            ErrorKind::TableFull => MRCACHE_ERR_WINDOW_TABLE_FULL,
            ErrorKind::Busy => MRCACHE_ERR_WINDOW_BUSY,
            ErrorKind::CorruptTable => MRCACHE_ERR_WINDOW_CORRUPT_TABLE,
            ErrorKind::NewerTable => MRCACHE_ERR_WINDOW_NEWER_TABLE,
            _ => MRCACHE_ERR_WINDOW_RANK_FAILED,
        };
        Self::detailed(code, error.errno(), error.rank(), &error)
    }
}

/// For the failure that `mrcache_last_error` describes: the lowest rank on which a collective call
/// failed, or the target of a lookup, or else -1.
///
/// Threads: each has its own.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_window_last_rank() -> c_int {
    details::rank()
}
