//! What the monitors that see system calls must know about them. Safe on the event path.

use crate::os::kernel::keeping_errno;
use crate::os::maps::for_each_mapping;
use monitor_range::AddrRange;
use std::ffi::c_int;
use std::ops::ControlFlow;

/// Whether `madvise` with this advice may drop or replace pinned pages. Advice that we do not
/// know is assumed to. Advice to reclaim, merge or collapse does not, as the kernel skips pinned pages.
#[inline]
pub fn discards(advice: c_int) -> bool {
    const MADV_COLLAPSE: c_int = 25;
    !matches!(
        advice,
        libc::MADV_NORMAL
            | libc::MADV_RANDOM
            | libc::MADV_SEQUENTIAL
            | libc::MADV_WILLNEED
            | libc::MADV_DONTFORK
            | libc::MADV_DOFORK
            | libc::MADV_MERGEABLE
            | libc::MADV_UNMERGEABLE
            | libc::MADV_HUGEPAGE
            | libc::MADV_NOHUGEPAGE
            | libc::MADV_DONTDUMP
            | libc::MADV_DODUMP
            | libc::MADV_WIPEONFORK
            | libc::MADV_KEEPONFORK
            | libc::MADV_COLD
            | libc::MADV_PAGEOUT
            | libc::MADV_POPULATE_READ
            | libc::MADV_POPULATE_WRITE
            | MADV_COLLAPSE
    )
}

/// The range that `shmdt(addr)` would unmap. As for the kernel, that spans each piece of a System V
/// segment whose offset is its distance from `addr`. If the list of mappings cannot be read, it is
/// everything from `addr` up. It does not allocate or lock, and leaves `errno` alone.
#[inline(never)] // Its buffers stay out of the frames of the common calls.
pub fn segment_at(addr: usize) -> AddrRange {
    let mut span = AddrRange::saturating(addr, 1).to_pages();
    let start = span.start();
    let listed = keeping_errno(|| {
        for_each_mapping(|piece| {
            if piece.name.starts_with(b"/SYSV")
                && piece.range.start().checked_sub(start) == Some(piece.offset as usize)
            {
                span = span.hull(piece.range);
            }
            ControlFlow::Continue(())
        })
    });
    listed.map_or(AddrRange::saturating(start, usize::MAX), |()| span)
}
