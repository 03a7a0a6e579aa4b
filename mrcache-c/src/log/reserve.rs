//! Memory for the one step whose allocations cannot be allowed to fail: `tracing` makes two when
//! it takes a subscriber, and aborts without them.

use monitor_core::internal::this_thread;
use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SIZE: usize = 1024;

/// Handed out in order, and never taken back.
static mut BYTES: [u8; SIZE] = [0; _];
static USED: AtomicUsize = AtomicUsize::new(0);
/// The thread that may use them, or 0.
static USER: AtomicUsize = AtomicUsize::new(0);

/// Runs `step`, which gets the reserve if `malloc` fails. It is enough for one call.
pub(super) fn with_reserve<T>(step: impl FnOnce() -> T) -> T {
    USER.store(this_thread(), Relaxed);
    let result = step();
    USER.store(0, Relaxed);
    result
}

#[cold]
fn take(layout: Layout) -> *mut u8 {
    let padded = layout.size() + layout.align();
    match (USER.load(Relaxed) == this_thread()).then(|| USED.fetch_add(padded, Relaxed)) {
        Some(used) if used + padded <= SIZE => {
            let free = (&raw mut BYTES).cast::<u8>().wrapping_add(used);
            free.map_addr(|addr| addr.next_multiple_of(layout.align()))
        }
        _ => null_mut(),
    }
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: a block is `System`'s, or bytes of the reserve that no other has had.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { take(layout) } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if block.addr().wrapping_sub((&raw const BYTES).addr()) >= SIZE {
            // SAFETY: the caller's promise, and the block is not the reserve's.
            unsafe { System.dealloc(block, layout) };
        }
    }
}
