//! An allocator that counts each thread's bytes, and fails on demand.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// What this thread has allocated, less what it has freed.
    pub static NET_BYTES: Cell<isize> = const { Cell::new(0) };
    /// This thread's next allocation of this size fails.
    pub static REFUSED_SIZE: Cell<usize> = const { Cell::new(0) };
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if REFUSED_SIZE.get() == layout.size() {
            REFUSED_SIZE.set(0);
            return std::ptr::null_mut();
        }
        NET_BYTES.set(NET_BYTES.get() + layout.size() as isize);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        NET_BYTES.set(NET_BYTES.get() - layout.size() as isize);
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(block, layout) }
    }
}
