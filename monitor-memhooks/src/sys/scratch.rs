//! Mappings made without libc, in which code is prepared.

use super::file::File;
use super::kernel::{self, try_call};
use super::maps;
use crate::arch;
use monitor_core::{AddrRange, page_size};
use mrcache_process::{Mapping, heap};
use std::io;

/// A private mapping, writable at first, that is unmapped when dropped.
pub(crate) struct Scratch(AddrRange);

impl Scratch {
    pub(crate) fn anonymous(len: usize) -> io::Result<Self> {
        Self::map(0, len, libc::MAP_ANONYMOUS, usize::MAX, 0)
    }

    pub(crate) fn of_file(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        // A page that the file does not reach into cannot be touched.
        if file.read_at(offset + (len - page_size()) as u64, &mut [0])? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Self::map(0, len, 0, file.descriptor(), offset)
    }

    /// Maps one page inside `window`, and within a jump's reach of `site`. The result is `None` if
    /// there is no room.
    pub(crate) fn within(window: AddrRange, site: usize) -> io::Result<Option<Self>> {
        maps::list(|mappings| Self::within_gaps(window, site, mappings))?
    }

    fn within_gaps(
        window: AddrRange,
        site: usize,
        mappings: &[Mapping<'_>],
    ) -> io::Result<Option<Self>> {
        /// The window may hold pages that were mapped after the list was read, our own among them.
        const TRIES: usize = 64;
        let heap_end = kernel::program_break().unwrap_or(0);
        let mut start = 1 << 20;
        for above in mappings {
            let mut end = above.range.start().max(start);
            if above.name == b"[stack]" {
                // Without a limit, the stack is left half of the gap below it.
                let limit = kernel::stack_limit().unwrap_or((end - start) / 2);
                end = end.saturating_sub(limit.saturating_add(1 << 20));
            }
            let first = start.max(window.start()).next_multiple_of(page_size());
            let last = end.min(window.end()).saturating_sub(page_size());
            let is_for_heap = (start - 1..end).contains(&heap_end);
            let is_near = |addr: &usize| addr.abs_diff(site) < arch::JUMP_REACH - page_size();
            let places = (first..=last).step_by(page_size()).filter(is_near);
            for addr in places.take(if is_for_heap { 0 } else { TRIES }) {
                let scratch = Self::map(addr, page_size(), libc::MAP_ANONYMOUS, usize::MAX, 0)?;
                if scratch.0.start() == addr {
                    return Ok(Some(scratch));
                }
            }
            start = start.max(above.range.end());
        }
        Ok(None)
    }

    /// Maps `len` bytes within a jump's reach of all of `code`.
    pub(crate) fn near(code: AddrRange, len: usize) -> io::Result<Self> {
        // The kernel's own choice is mostly next to a library that it has just placed.
        match Self::anonymous(len)? {
            first if code.hull(first.0).len() < arch::JUMP_REACH => Ok(first),
            _ => maps::list(|mappings| Self::in_nearest_gap(code, len, mappings))?,
        }
    }

    fn in_nearest_gap(code: AddrRange, len: usize, mappings: &[Mapping<'_>]) -> io::Result<Self> {
        let distance = |addr: usize| code.hull(AddrRange::saturating(addr, len)).len();
        let heap_end = kernel::program_break().unwrap_or(0);
        let mut places = Vec::new();
        let mut start = 1 << 20;
        for above in mappings {
            let end = above.range.start();
            // The heap and the stack need room to grow. The heap may not be mapped yet.
            if end.saturating_sub(start) >= len {
                let bottom = (!(start - 1..end).contains(&heap_end)).then_some(start);
                let top = (above.name != b"[stack]").then_some(end - len);
                let is_near = |&addr: &usize| distance(addr) < arch::JUMP_REACH;
                heap::extend(&mut places, bottom.into_iter().chain(top).filter(is_near))?;
            }
            start = start.max(above.range.end());
        }
        places.sort_unstable_by_key(|&addr| distance(addr));
        for addr in places {
            // The address is a hint, so nothing is replaced if another thread got there first.
            let scratch = Self::map(addr, len, libc::MAP_ANONYMOUS, usize::MAX, 0)?;
            if distance(scratch.0.start()) < arch::JUMP_REACH {
                return Ok(scratch);
            }
        }
        Err(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))
    }

    fn map(hint: usize, len: usize, flags: i32, fd: usize, offset: u64) -> io::Result<Self> {
        let protection = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let flags = (flags | libc::MAP_PRIVATE) as usize;
        let args = [hint, len, protection, flags, fd, offset as usize];
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let addr = unsafe { try_call(libc::SYS_mmap, args) }?;
        Ok(Self(AddrRange::saturating(addr, len)))
    }

    pub(crate) fn range(&self) -> AddrRange {
        self.0
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, and writable until `into_code` consumes it.
        unsafe { std::slice::from_raw_parts_mut(self.0.start() as *mut u8, self.0.len()) }
    }

    /// Copies `bytes` to `offset`.
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Makes it readable and executable, with the `extra` protection bits and no others.
    pub(crate) fn into_code(self, extra: i32) -> io::Result<Code> {
        arch::make_fetchable(self.0);
        let protection = (libc::PROT_READ | libc::PROT_EXEC | extra) as usize;
        // SAFETY: the mapping is ours.
        unsafe { try_call(libc::SYS_mprotect, [self.0.start(), self.0.len(), protection]) }?;
        Ok(Code(self))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        _ = unsafe { try_call(libc::SYS_munmap, [self.0.start(), self.0.len()]) };
    }
}

/// Finished code that nothing runs yet.
pub(crate) struct Code(Scratch);

impl Code {
    /// Leaves it mapped, and returns where.
    pub(crate) fn leak(self) -> AddrRange {
        std::mem::ManuallyDrop::new(self).0.0
    }

    /// Puts these pages in the place of those at `addr`, in one step for every thread.
    ///
    /// # Safety
    ///
    /// A thread that is at any instruction of the old pages can carry on in these.
    pub(crate) unsafe fn replace(self, addr: usize) -> io::Result<()> {
        let (from, len) = (self.0.0.start(), self.0.0.len());
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
        // SAFETY: the caller's promise.
        unsafe { try_call(libc::SYS_mremap, [from, len, len, flags, addr]) }?;
        std::mem::forget(self);
        Ok(())
    }
}
