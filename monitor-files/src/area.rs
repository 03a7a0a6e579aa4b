//! Mappings of our own, and the ways to make them.
//!
//! The calls go past libc's wrappers, which a sanitizer or another cache's hooks may have replaced.
#![expect(unsafe_code, reason = "it maps and unmaps memory")]

use crate::Obstacle;
use crate::sys::checked;
use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE, c_int};
use monitor_core::{AddrRange, page_size};
use std::os::fd::RawFd;
use std::{io, mem, ptr, slice};

/// Addresses that we have mapped, and that are unmapped when it is dropped. It may be empty.
#[derive(Debug, Default)]
pub(crate) struct Area(AddrRange);

/// An area, and the address in the program's mapping that its start stands for.
pub(crate) type Placed = (Area, usize);

impl Area {
    fn map(len: usize, rights: c_int, flags: c_int, fd: RawFd, offset: u64) -> io::Result<Self> {
        let [rights, flags, fd] = [rights, flags | MAP_NORESERVE, fd].map(libc::c_long::from);
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { libc::syscall(libc::SYS_mmap, 0_usize, len, rights, flags, fd, offset) };
        Ok(Self(AddrRange::saturating(checked(start)?, len)))
    }

    pub(crate) fn reserve(len: usize) -> io::Result<Self> {
        Self::map(len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    }

    /// Zeroes, which take no memory but for their page table.
    pub(crate) fn zeroes(len: usize) -> io::Result<Self> {
        Self::map(len, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    }

    pub(crate) fn of_file(fd: RawFd, offset: u64, len: usize, shared: bool) -> io::Result<Self> {
        Self::map(len, PROT_READ, if shared { libc::MAP_SHARED } else { MAP_PRIVATE }, fd, offset)
    }

    /// Another mapping of what the shared mapping at `pages` maps. It needs no descriptor, but the
    /// kernel refuses it for hugetlb pages.
    pub(crate) fn duplicate(pages: AddrRange) -> io::Result<Self> {
        let (old, len, flags) = (pages.start(), pages.len(), libc::MREMAP_MAYMOVE as usize);
        // SAFETY: with an old size of 0, the old mapping stays as it is.
        let start = unsafe { libc::syscall(libc::SYS_mremap, old, 0_usize, len, flags, 0_usize) };
        Ok(Self(AddrRange::saturating(checked(start)?, len)))
    }

    /// The whole of a System V segment.
    pub(crate) fn of_segment(id: c_int) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address.
        let start = checked(unsafe { libc::shmat(id, ptr::null(), libc::SHM_RDONLY) } as _)?;
        // Only the list of mappings has its length, which is rounded up to its size of page.
        let (first, mut found) = (AddrRange::saturating(start, 1), None);
        _ = mrcache_process::for_each_mapping_of(first, first, |it| found = Some(it.range));
        found.filter(|range| range.start() == start).map(Self).ok_or_else(|| {
            // SAFETY: the attachment is ours.
            unsafe { libc::shmdt(start as _) };
            io::ErrorKind::NotFound.into()
        })
    }

    #[inline]
    pub(crate) fn range(&self) -> AddrRange {
        self.0
    }

    /// The addresses here that stand for `pages`, given that the start stands for `original`.
    #[inline]
    pub(crate) fn counterpart(&self, original: usize, pages: AddrRange) -> Option<AddrRange> {
        let start = self.0.start().checked_add(pages.start().checked_sub(original)?)?;
        AddrRange::new(start, pages.len()).filter(|range| self.0.contains(*range))
    }

    /// Fills the page table for the [`counterpart`](Self::counterpart) of `pages`, and then takes all
    /// access away, so that nothing can fill it again.
    pub(crate) fn filled(self, original: usize, pages: AddrRange) -> Result<Self, Obstacle> {
        let wanted = self.counterpart(original, pages).ok_or(Obstacle::NoPages)?;
        let call = |number, argument: c_int| {
            let argument = libc::c_long::from(argument);
            // SAFETY: the area is ours, and none of these calls changes the contents of a page.
            checked(unsafe { libc::syscall(number, self.0.start(), self.0.len(), argument) })
        };
        call(libc::SYS_madvise, libc::MADV_DONTFORK).map_err(|_| Obstacle::Refused)?;
        _ = call(libc::SYS_madvise, libc::MADV_DONTDUMP);
        // A duplicate of a locked mapping is locked too, and would count against the limit.
        _ = call(libc::SYS_munlock, 0);
        fault_in(wanted)?;
        call(libc::SYS_mprotect, PROT_NONE).map_err(|_| Obstacle::Refused)?;
        Ok(self)
    }

    /// Splits off the addresses below `end`, if that lies in the area.
    pub(crate) fn take_until(&mut self, end: usize) -> Option<Self> {
        let head = AddrRange::new(self.0.start(), end.checked_sub(self.0.start())?)?;
        self.0 = AddrRange::new(end, self.0.end().checked_sub(end)?)?;
        Some(Self(head))
    }

    /// Takes over an area that begins where this one ends. Any other is unmapped.
    pub(crate) fn append(&mut self, mut next: Self) {
        if next.0.start() == self.0.end() {
            self.0 = AddrRange::saturating(self.0.start(), self.0.len() + next.0.len());
            next.abandon();
        }
    }

    /// Moves the mapping, with its page table, over `place`, which is as long.
    pub(crate) fn move_to(mut self, place: Self) -> io::Result<Self> {
        // A call that fails may have unmapped the place, and another thread may then have got it.
        let target = mem::ManuallyDrop::new(place).0;
        let (old, len) = (self.0.start(), self.0.len().min(target.len()));
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
        // SAFETY: both areas are ours.
        checked(unsafe { libc::syscall(libc::SYS_mremap, old, len, len, flags, target.start()) })?;
        self.0 = target;
        Ok(self)
    }

    /// Gives the addresses up without unmapping them.
    pub(crate) fn abandon(&mut self) {
        self.0 = AddrRange::default();
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the area is ours, and nothing points into it.
            unsafe { libc::syscall(libc::SYS_munmap, self.0.start(), self.0.len()) };
        }
    }
}

/// Words that do not come from the heap, and take memory only once they are written.
pub(crate) struct Words(Area);

impl Words {
    pub(crate) fn new(count: usize) -> io::Result<Self> {
        let (len, flags) = (count * size_of::<u64>(), MAP_PRIVATE | MAP_ANONYMOUS);
        Area::map(len, PROT_READ | PROT_WRITE, flags, -1, 0).map(Self)
    }

    pub(crate) fn get(&mut self) -> &mut [u64] {
        let range = self.0.range();
        // SAFETY: the mapping is ours, writable, aligned to a page and initialised.
        unsafe { slice::from_raw_parts_mut(range.start() as _, range.len() / size_of::<u64>()) }
    }
}

/// Has the kernel map `pages` as a read would. A page that is missing gives an error, not a signal.
pub(crate) fn fault_in(pages: AddrRange) -> Result<(), Obstacle> {
    let advice = libc::MADV_POPULATE_READ;
    // SAFETY: the advice changes no contents.
    let outcome = unsafe { libc::syscall(libc::SYS_madvise, pages.start(), pages.len(), advice) };
    if outcome == 0 || read_each_page(pages) { Ok(()) } else { Err(Obstacle::NoPages) }
}

/// The way before Linux 5.14, which lacks that advice.
fn read_each_page(pages: AddrRange) -> bool {
    const BATCH: usize = 32;
    (pages.start()..pages.end()).step_by(BATCH * page_size()).all(|first| {
        let count = BATCH.min((pages.end() - first) / page_size());
        let byte = |at| libc::iovec { iov_base: (first + at * page_size()) as _, iov_len: 1 };
        let (sources, mut bytes): ([_; BATCH], _) = (std::array::from_fn(byte), [0_u8; BATCH]);
        let target = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: count };
        // SAFETY: only `bytes` is written. The caller names itself, as the main thread may have ended.
        let read = unsafe {
            let (caller, number) = (libc::syscall(libc::SYS_gettid), libc::SYS_process_vm_readv);
            libc::syscall(number, caller, &target, 1_usize, sources.as_ptr(), count, 0_usize)
        };
        read as usize == count
    })
}
