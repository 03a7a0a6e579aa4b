//! Memory that is reused but never unmapped, so that a late reader always finds a value of the
//! type that it expects. It comes from `mmap`, which keeps the program's allocator out of our lock.
#![expect(unsafe_code, reason = "it carves values out of mappings")]

use crate::base::list::Linked;
use monitor_core::page_size;
use std::alloc::Layout;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, slice};

const FIRST_CHUNK: usize = 64 << 10;
const LARGEST_CHUNK: usize = 2 << 20;
/// Processors fetch cache lines in pairs, so what two threads write is kept this far apart.
const LINE_PAIR: usize = 128;

/// A type that can be made in fresh memory without writing to it, or passing it over the stack.
///
/// # Safety
/// All zeroes is a valid value, and means the same as the default one.
pub(crate) unsafe trait Blank: Default + Sync + 'static {}

/// Hands out values that live for ever.
#[derive(Default)]
pub(crate) struct Arena {
    next: usize,
    end: usize,
    mapped: usize,
}

impl Arena {
    /// Room that holds zeroes, is never handed out again, and is never unmapped.
    #[inline(never)]
    fn room(&mut self, layout: Layout) -> io::Result<usize> {
        if self.next.next_multiple_of(layout.align()) + layout.size() > self.end {
            let len = self.mapped.clamp(FIRST_CHUNK, LARGEST_CHUNK).max(layout.size());
            let len = len.next_multiple_of(page_size());
            self.next = map(len)?;
            if len > LARGEST_CHUNK {
                // SAFETY: harmless advice on our own mapping. Little of so large a value is ever touched.
                unsafe { libc::madvise(self.next as *mut _, len, libc::MADV_NOHUGEPAGE) };
            }
            self.end = self.next + len;
            self.mapped += len;
        }
        let start = self.next.next_multiple_of(layout.align());
        self.next = start + layout.size();
        Ok(start)
    }

    pub(crate) fn place<T>(&mut self, value: T) -> io::Result<&'static T> {
        let item = self.room(Layout::new::<T>())? as *mut T;
        // SAFETY: the room fits the value, and is its alone for ever.
        unsafe {
            item.write(value);
            Ok(&*item)
        }
    }

    /// A default value, whose pages are not touched until it is used.
    pub(crate) fn blank<T: Blank>(&mut self) -> io::Result<&'static T> {
        // SAFETY: the room fits the value, is its alone for ever, and holds zeroes.
        Ok(unsafe { &*(self.room(Layout::new::<T>())? as *const T) })
    }

    /// `len` default values, which share no cache line with anything else.
    pub(crate) fn row<T: Blank>(&mut self, len: usize) -> io::Result<&'static [T]> {
        let layout = Layout::array::<T>(len).and_then(|layout| layout.align_to(LINE_PAIR));
        let room = self.room(layout.map_err(|_| io::ErrorKind::OutOfMemory)?.pad_to_align())?;
        // SAFETY: as in `blank`.
        Ok(unsafe { slice::from_raw_parts(room as *const T, len) })
    }
}

/// Values of one type that are handed out, given back, and handed out again.
#[derive(Default)]
pub(crate) struct FreeList<T: Linked> {
    /// The top of a stack.
    free: Option<&'static T>,
    arena: Arena,
}

impl<T: Linked + Blank> FreeList<T> {
    /// A new default value, or one that was given back, as it was left.
    #[inline]
    pub(crate) fn take(&mut self) -> io::Result<&'static T> {
        let Some(item) = self.free else { return self.arena.blank() };
        self.free = item.next();
        Ok(item)
    }

    #[inline]
    pub(crate) fn give(&mut self, item: &'static T) {
        item.set_next(self.free.replace(item));
    }
}

/// An array of numbers that has one owner, starts as zeroes, and is unmapped when it is dropped.
pub(crate) struct Numbers(NonNull<[u64]>);

// SAFETY: it owns its memory, as a box does.
unsafe impl Send for Numbers {}

impl Numbers {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        let start = map((len * size_of::<u64>()).next_multiple_of(page_size()))?;
        let start = NonNull::new(start as *mut u64).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(NonNull::slice_from_raw_parts(start, len)))
    }

    /// Has the processor start to fetch a number, where it has a way to be asked.
    #[inline]
    pub(crate) fn prefetch(&self, _at: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction, which takes any address and reads nothing.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.as_ptr().wrapping_add(_at).cast());
        }
    }
}

impl Deref for Numbers {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        // SAFETY: the mapping is ours.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Numbers {
    fn deref_mut(&mut self) -> &mut [u64] {
        // SAFETY: the mapping is ours.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Numbers {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len() * size_of::<u64>()) };
    }
}

/// Where our own mappings begin: somewhat below the place at which the kernel puts the program's.
///
/// In a hole that the program has just left, our memory would make a dangling request succeed. Far
/// from the kernel's choices, it could be in the way of a heap at a fixed address. Here no program can
/// count on an address, since the kernel moves its choices by more than that from run to run.
fn first_address() -> usize {
    static FIRST: AtomicUsize = AtomicUsize::new(0);
    if FIRST.load(Relaxed) == 0 {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses the address, and the page is ours to unmap.
        unsafe {
            let chosen = libc::mmap(std::ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0);
            if chosen != libc::MAP_FAILED {
                libc::munmap(chosen, 1);
                let first = (chosen.addr() - chosen.addr() / 1024) & !(LARGEST_CHUNK - 1);
                _ = FIRST.compare_exchange(0, first, Relaxed, Relaxed);
            }
        }
    }
    FIRST.load(Relaxed)
}

/// Maps zeroes, by preference just after our last mapping.
fn map(len: usize) -> io::Result<usize> {
    static USED: AtomicUsize = AtomicUsize::new(0);
    let step =
        |used: usize| used.next_multiple_of(if len == LARGEST_CHUNK { len } else { 1 }) + len;
    let before = USED.fetch_update(Relaxed, Relaxed, |used| Some(step(used))).unwrap_or_default();
    let hint = first_address() + step(before) - len;
    let (protection, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: without `MAP_FIXED` the address is only a hint, and nothing is replaced.
    let chunk = unsafe { libc::mmap(hint as *mut _, len, protection, flags, -1, 0) };
    if chunk == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    if len == LARGEST_CHUNK {
        // SAFETY: harmless advice on our own mapping. It spares a large cache its TLB misses.
        unsafe { libc::madvise(chunk, len, libc::MADV_HUGEPAGE) };
    }
    Ok(chunk as usize)
}
