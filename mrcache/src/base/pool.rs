//! Memory that is reused but never unmapped, so that a late reader always finds a value of the
//! type that it expects. It comes from `mmap`, which keeps the program's allocator out of our lock.

use crate::base::list::Linked;
use monitor_core::page_size;
use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const FIRST_CHUNK: usize = 64 << 10;
const LARGEST_CHUNK: usize = 2 << 20;

/// Hands out values of one type that live for ever.
#[derive(Default)]
pub(crate) struct Arena<T> {
    next: usize,
    end: usize,
    mapped: usize,
    item: PhantomData<T>,
}

impl<T: Default> Arena<T> {
    #[inline(never)]
    pub(crate) fn make(&mut self) -> io::Result<&'static T> {
        if self.end - self.next < size_of::<T>() {
            let len = self.mapped.clamp(FIRST_CHUNK, LARGEST_CHUNK).next_multiple_of(page_size());
            self.next = map(len)?;
            self.end = self.next + len;
            self.mapped += len;
        }
        let item = self.next as *mut T;
        self.next += size_of::<T>();
        // SAFETY: the place is unused, aligned, inside a chunk, and never unmapped.
        unsafe {
            item.write(T::default());
            Ok(&*item)
        }
    }
}

#[derive(Default)]
pub(crate) struct Pool<T: Linked> {
    /// The top of a stack.
    free: Option<&'static T>,
    arena: Arena<T>,
}

impl<T: Linked + Default> Pool<T> {
    /// A new default value, or one that was given back, as it was left.
    #[inline]
    pub(crate) fn take(&mut self) -> io::Result<&'static T> {
        let Some(item) = self.free else { return self.arena.make() };
        self.free = item.next();
        Ok(item)
    }

    #[inline]
    pub(crate) fn give(&mut self, item: &'static T) {
        item.set_next(self.free.replace(item));
    }
}

/// Maps zeroes, by preference far from the program's own mappings. In a hole that the program
/// has just left, our memory would make a dangling request succeed.
pub(crate) fn map(len: usize) -> io::Result<usize> {
    const AREA: usize = 1 << 45;
    static USED: AtomicUsize = AtomicUsize::new(0);
    let randomised = ((&raw const USED) as usize) << 9 & (AREA / 16 - 1) & !(LARGEST_CHUNK - 1);
    let step =
        |used: usize| used.next_multiple_of(if len == LARGEST_CHUNK { len } else { 1 }) + len;
    let before = USED.fetch_update(Relaxed, Relaxed, |used| Some(step(used))).unwrap_or_default();
    let hint = AREA + randomised + step(before) - len;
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
