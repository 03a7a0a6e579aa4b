//! An allocator that goes on when `malloc` fails, where Rust would abort the host's process.
//!
//! It then takes from arenas: mapped ones of doubling size, and a static one for when `mmap`
//! fails too. An arena hands out bytes in order, and starts again when all have come back.
//! Nothing here locks, so it is safe across a fork.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

const SMALLEST: usize = 256 << 10;

#[global_allocator]
static HEAP: Heap = Heap;

/// Arena `i` is mapped on first use, with `SMALLEST << i` bytes, and never unmapped.
static MAPPED: [Arena; 14] = [const { Arena::at(null_mut()) }; _];
static RESERVE: Arena = Arena::at((&raw mut RESERVE_BYTES).cast());
static mut RESERVE_BYTES: [u8; SMALLEST] = [0; _];
/// Until `malloc` has failed, no block can be an arena's.
static IN_USE: AtomicBool = AtomicBool::new(false);

struct Arena {
    start: AtomicPtr<u8>,
    /// The number of live blocks in the high half; in the low half, the offset of the free bytes.
    state: AtomicU64,
}

const ONE_BLOCK: u64 = 1 << 32;

impl Arena {
    const fn at(start: *mut u8) -> Self {
        Self { start: AtomicPtr::new(start), state: AtomicU64::new(0) }
    }

    /// Each arena with its size, in the order of use.
    fn all() -> impl Iterator<Item = (&'static Self, usize)> {
        let mapped = MAPPED.iter().zip(0..).map(|(arena, i)| (arena, SMALLEST << i));
        mapped.chain([(&RESERVE, SMALLEST)])
    }

    fn map(&self, size: usize) -> Option<*mut u8> {
        if self.start.load(Acquire).is_null() {
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: a new mapping, which is unmapped only if it was never published.
            unsafe {
                let fresh = libc::mmap(null_mut(), size, rights, flags, -1, 0);
                if fresh == libc::MAP_FAILED {
                    return None;
                }
                if self.start.compare_exchange(null_mut(), fresh.cast(), AcqRel, Acquire).is_err() {
                    libc::munmap(fresh, size);
                }
            }
        }
        Some(self.start.load(Acquire))
    }

    fn take(&self, size: usize, layout: Layout) -> Option<*mut u8> {
        let start = (layout.size() <= size).then(|| self.map(size))??;
        let mut offset = 0;
        let taken = self.state.try_update(AcqRel, Acquire, |state| {
            let free = state % ONE_BLOCK;
            offset = (start.addr() + free as usize).next_multiple_of(layout.align()) - start.addr();
            let end = offset + layout.size();
            (end <= size).then(|| state - free + ONE_BLOCK + end as u64)
        });
        taken.ok().map(|_| start.wrapping_add(offset))
    }

    fn give_back(&self) {
        self.state.update(AcqRel, Acquire, |state| match state - ONE_BLOCK {
            ..ONE_BLOCK => 0,
            rest => rest,
        });
    }

    #[inline]
    fn owning(block: *mut u8) -> Option<&'static Self> {
        if !IN_USE.load(Relaxed) {
            return None;
        }
        let owns = |(arena, size): &(&Self, usize)| {
            let start = arena.start.load(Acquire);
            !start.is_null() && block.addr().wrapping_sub(start.addr()) < *size
        };
        Self::all().find(owns).map(|(arena, _)| arena)
    }
}

#[cold]
fn fall_back(layout: Layout) -> *mut u8 {
    IN_USE.store(true, Relaxed);
    Arena::all().find_map(|(arena, size)| arena.take(size, layout)).unwrap_or(null_mut())
}

struct Heap;

// SAFETY: a block is `System`'s, or bytes of an arena that no other live block has.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { fall_back(layout) } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match Arena::owning(block) {
            Some(arena) => arena.give_back(),
            // SAFETY: the caller's promise, and the block is no arena's.
            None => unsafe { System.dealloc(block, layout) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises. A `realloc` that fails leaves the block as it was.
        unsafe {
            if Arena::owning(block).is_none() {
                let resized = System.realloc(block, layout, size);
                if !resized.is_null() {
                    return resized;
                }
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
