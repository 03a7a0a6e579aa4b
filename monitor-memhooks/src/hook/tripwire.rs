//! Noticing at once that the hooks may have been bypassed. On the event path: it only records.
//!
//! The guard is looked at only on a miss, and a cache may go on hitting for ever. So whatever
//! may bring unhooked code into use retires every entry, which makes the next request a miss.

use crate::sys::kernel;
use monitor_core::{AddrRange, Event, notify};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// The bounds of libc, the loader, and libpthread where that is separate. Unused ones are zero.
static COVERED: [[AtomicUsize; 2]; 8] = [const { [const { AtomicUsize::new(0) }; 2] }; 8];

/// Rises when a library that needs hooks has been mapped, when the protection of covered code is
/// about to change, and when it has. The guard holds only while it stands still.
static TRIPS: AtomicU64 = AtomicU64::new(0);

/// Makes a change to the protection of `code` trip the wire.
pub(crate) fn cover(code: AddrRange) {
    let is_ours = |start: &AtomicUsize| {
        let taken = start.compare_exchange(0, code.start(), Relaxed, Relaxed).err();
        taken.is_none_or(|start| start == code.start())
    };
    if let Some([_, end]) = COVERED.iter().find(|[start, _]| is_ours(start)) {
        end.store(code.end(), Relaxed);
    }
}

/// Another patcher makes libc writable before it writes, and read-only again afterwards.
#[inline(never)]
pub(super) fn on_protection_change(range: AddrRange) {
    let overlaps = |[start, end]: &[AtomicUsize; 2]| {
        range.start() < end.load(Relaxed) && start.load(Relaxed) < range.end()
    };
    if COVERED.iter().any(overlaps) {
        trip();
    }
}

/// `dlmopen` brings in a second libc.
#[inline(never)]
pub(super) fn on_code_mapped(fd: u32) {
    if kernel::path_of(fd, &mut [0; 512]).is_none_or(needs_hooks) {
        trip();
    }
}

/// Whether the library at `path` makes memory calls on libc's behalf. Safe on the event path.
///
/// Old glibc has wrappers in libpthread. UCX diverts `brk` to an instruction of its own.
pub(crate) fn needs_hooks(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    ["libc.so", "libc-2.", "libpthread.so", "libpthread-2.", "libucm.so"]
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()))
}

fn trip() {
    TRIPS.fetch_add(1, Release);
    notify(Event::ANYTHING);
}

#[inline]
pub(crate) fn trips() -> u64 {
    TRIPS.load(Acquire)
}
