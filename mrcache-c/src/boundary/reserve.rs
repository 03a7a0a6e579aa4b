//! Memory for the few steps that would abort without it, such as `Arc::new`. The library allocates
//! beforehand, where it can still report a failure, and its allocator falls back on that.

use mrcache_process::ThreadKey;
use mrcache_process::heap::NoMemory;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;

/// No step makes more allocations than this, or larger ones.
const BLOCKS: usize = 3;
const BLOCK_SIZE: usize = 1024;

/// Blocks from `malloc`. Each is null once it has been handed out.
struct Reserve([Cell<*mut c_void>; BLOCKS]);

/// The reserve of the step that the thread is running, or null.
static CURRENT: ThreadKey = ThreadKey::new(None);

/// Runs `step`, unless there is no memory to set aside for it.
pub(crate) fn with_reserve<T>(step: impl FnOnce() -> T) -> Result<T, NoMemory> {
    // SAFETY: `malloc` has no preconditions.
    let reserve = Reserve([(); BLOCKS].map(|()| Cell::new(unsafe { libc::malloc(BLOCK_SIZE) })));
    let is_full = reserve.0.iter().all(|block| !block.get().is_null());
    // SAFETY: the key has no destructor, and dropping the reserve clears it.
    let is_ready = is_full && unsafe { CURRENT.set((&raw const reserve).cast_mut().cast()) };
    is_ready.then(step).ok_or(NoMemory)
}

impl Drop for Reserve {
    fn drop(&mut self) {
        // SAFETY: null suits any key, and the blocks that are left were never handed out.
        unsafe {
            CURRENT.set(null_mut());
            self.0.iter().for_each(|block| libc::free(block.get()));
        }
    }
}

#[cold]
fn take(layout: Layout) -> Option<*mut c_void> {
    let fits = layout.size() <= BLOCK_SIZE && layout.align() <= align_of::<libc::max_align_t>();
    // SAFETY: it is null, or this thread's reserve, which is alive.
    let reserve = unsafe { CURRENT.get().cast::<Reserve>().as_ref() }.filter(|_| fits)?;
    reserve.0.iter().map(|block| block.replace(null_mut())).find(|block| !block.is_null())
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: every block is from `malloc`, as `System`'s are, and none is handed out twice.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { take(layout).unwrap_or_default().cast() } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller's promise.
        unsafe { libc::free(block.cast()) };
    }
}
