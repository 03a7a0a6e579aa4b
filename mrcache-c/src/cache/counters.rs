//! What a cache has done.

use super::lifecycle::mrcache_t;
use crate::boundary::args::{Growable, borrow, write_struct};
use crate::boundary::error::guard;
use mrcache::UncachedReason;
use std::ffi::c_int;

/// The caller asked for an uncached registration.
pub const MRCACHE_UNCACHED_REQUESTED: u32 = 1;
/// No monitor for this kind of memory is running.
pub const MRCACHE_UNCACHED_NO_MONITOR: u32 = 2;
/// The monitors cannot watch this memory.
pub const MRCACHE_UNCACHED_UNWATCHABLE: u32 = 3;
/// It alone exceeds `max_entries` or `max_bytes`. While it is held, it serves other requests too.
pub const MRCACHE_UNCACHED_OVER_LIMIT: u32 = 4;
/// An event, or another thread's miss, got in the way.
pub const MRCACHE_UNCACHED_RACED: u32 = 5;

const _: () = assert!(UncachedReason::ALL.len() == 5, "a new reason needs a number and a counter");

pub(crate) fn reason_number(reason: UncachedReason) -> u32 {
    match reason {
        UncachedReason::Requested => MRCACHE_UNCACHED_REQUESTED,
        UncachedReason::NoMonitor => MRCACHE_UNCACHED_NO_MONITOR,
        UncachedReason::OverLimit => MRCACHE_UNCACHED_OVER_LIMIT,
        UncachedReason::Raced => MRCACHE_UNCACHED_RACED,
        _ => MRCACHE_UNCACHED_UNWATCHABLE,
    }
}

/// A cache's counts since it was opened, or since the fork that made this process.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mrcache_counters_t {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// Requests served by a registration that was already there.
    pub hits: u64,
    /// Requests that went to the registrar, the uncached and the failed ones included.
    pub misses: u64,
    /// Misses whose registration was widened to take in overlapping entries.
    pub merges: u64,
    /// Entries retired to make room.
    pub evictions: u64,
    /// Entries retired by an event or by `mrcache_invalidate`.
    pub invalidations: u64,
    /// Deregistrations that failed.
    pub failed_deregistrations: u64,
    /// Registrations that exist now: cached, retired but not yet reclaimed, and uncached.
    pub registrations: u64,
    /// The sum of their lengths.
    pub pinned_bytes: u64,
    /// Requests served with MRCACHE_UNCACHED_REQUESTED.
    pub uncached_requested: u64,
    /// Requests served with MRCACHE_UNCACHED_NO_MONITOR.
    pub uncached_no_monitor: u64,
    /// Requests served with MRCACHE_UNCACHED_UNWATCHABLE.
    pub uncached_unwatchable: u64,
    /// Requests served with MRCACHE_UNCACHED_OVER_LIMIT.
    pub uncached_over_limit: u64,
    /// Requests served with MRCACHE_UNCACHED_RACED.
    pub uncached_raced: u64,
}

// SAFETY: a size, and then integers of one word.
unsafe impl Growable for mrcache_counters_t {
    const MIN_SIZE: usize = std::mem::offset_of!(Self, uncached_raced) + size_of::<u64>();
}

/// Reads the cache's counters.
///
/// Ownership: fills the caller's struct.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_counters(
    cache: *mut mrcache_t,
    counters: *mut mrcache_counters_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let now = unsafe { borrow(cache, "cache") }?.counters();
        let value = mrcache_counters_t {
            struct_size: 0,
            hits: now.hits,
            misses: now.misses,
            merges: now.merges,
            evictions: now.evictions,
            invalidations: now.invalidations,
            failed_deregistrations: now.failed_deregistrations,
            registrations: now.registrations,
            pinned_bytes: now.pinned_bytes,
            uncached_requested: now.uncached(UncachedReason::Requested),
            uncached_no_monitor: now.uncached(UncachedReason::NoMonitor),
            uncached_unwatchable: now.uncached(UncachedReason::Unwatchable),
            uncached_over_limit: now.uncached(UncachedReason::OverLimit),
            uncached_raced: now.uncached(UncachedReason::Raced),
        };
        // SAFETY: the header's rules.
        unsafe { write_struct(counters, "counters", value) }
    })
}
