//! Keeping glibc from reserving 64 MiB of address space for each of the library's threads.
//!
//! At a thread's first `free`, glibc makes it a small cache of blocks, and reserves a whole arena to
//! put that in. Nearly every registrar frees its key on the background thread. If the reservation
//! fails, glibc maps one page for the cache instead, and `free` never asks again. So a new thread
//! frees one block at once, and the hooks on libc refuse the reservation that this one call makes.
//! A callback that goes on to call `malloc` gets its arena as on any other thread.

use super::caller::this_thread;
use crate::fork::{Turns, generation, is_generation};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

static CAN_REFUSE: AtomicBool = AtomicBool::new(false);
/// The thread that is inside its first `free`, or 0. The generation is mixed in, so that the word
/// names no thread of a forked child.
static FREEING: AtomicU64 = AtomicU64::new(0);

/// Says that hooks now ask [`is_arena_unwanted`] about each reservation of address space.
pub fn offer_to_refuse_arenas() {
    CAN_REFUSE.store(true, Relaxed);
}

/// Whether a reservation by the calling thread is to fail. Safe on the event path.
pub fn is_arena_unwanted() -> bool {
    let freeing = FREEING.load(Relaxed);
    freeing != 0 && is_generation(freeing ^ this_thread() as u64)
}

/// A block from glibc's allocator for a new thread to free.
pub(super) struct FirstBlock(NonNull<c_void>);

// SAFETY: any thread may free a block.
unsafe impl Send for FirstBlock {}

impl FirstBlock {
    /// There is none unless the program uses glibc's allocator, and an arena can be refused.
    pub(super) fn new() -> Option<Self> {
        let is_of_use = CAN_REFUSE.load(Relaxed) && is_allocator_glibcs();
        // SAFETY: `malloc` has no preconditions.
        is_of_use.then(|| NonNull::new(unsafe { libc::malloc(1) }).map(Self)).flatten()
    }

    /// Frees it without getting the calling thread an arena.
    pub(super) fn free_without_arena(self) {
        static THREADS: Turns = Turns::new();
        THREADS.take(|| {
            FREEING.store(generation() ^ this_thread() as u64, Relaxed);
            // The compiler takes `free` to read no static, and must not move it past the stores.
            std::hint::black_box(drop as fn(Self))(self);
            FREEING.store(0, Relaxed);
        });
    }
}

impl Drop for FirstBlock {
    fn drop(&mut self) {
        // SAFETY: the block is ours.
        unsafe { libc::free(self.0.as_ptr()) };
    }
}

fn is_allocator_glibcs() -> bool {
    cfg_select! {
        target_env = "gnu" => {
            unsafe extern "C" {
                fn __libc_free(block: *mut c_void);
            }
            let [ours, glibcs] = std::hint::black_box([libc::free as *const (), __libc_free as _]);
            ours == glibcs
        }
        _ => false,
    }
}
