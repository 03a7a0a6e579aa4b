//! The cache's rights as verbs flags.

use crate::sys;
use mrcache::Access;
use std::ffi::c_uint;

/// Verbs refuses remote writes and atomics without local write, so they imply it.
pub(crate) fn flags(access: Access) -> c_uint {
    let rights = [
        (access.writes(), sys::ACCESS_LOCAL_WRITE),
        (access.contains(Access::REMOTE_WRITE), sys::ACCESS_REMOTE_WRITE),
        (access.contains(Access::REMOTE_READ), sys::ACCESS_REMOTE_READ),
        (access.contains(Access::REMOTE_ATOMIC), sys::ACCESS_REMOTE_ATOMIC),
    ];
    rights.into_iter().filter(|(wanted, _)| *wanted).map(|(_, flag)| flag).sum()
}
