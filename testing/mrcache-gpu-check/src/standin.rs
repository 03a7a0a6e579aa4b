//! The controls that only a stand-in driver has (`standins/heap.h`).

use mrcache_process::Library;
use std::ffi::c_int;

/// What CUDA does about a pointer attribute that its header does not list for the query.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum Unlisted {
    /// `cuPointerGetAttributes` fails, as it does by default.
    RefusedInLists,
    /// It succeeds, and leaves the value alone.
    IgnoredInLists,
    /// `cuPointerGetAttribute` fails too.
    Refused,
    Answered,
}

pub struct StandIn {
    /// Makes queries about pointers fail with a code; 0 ends that.
    pub fail: extern "C" fn(c_int),
    pub shut_down: extern "C" fn(),
    /// Makes HIP name the pool of an allocation.
    pub name_pools: extern "C" fn(),
    /// Makes CUDA's devices unable to export.
    pub lack_dma_buf: extern "C" fn(),
    /// Makes CUDA give a mapping the buffer ID of its reservation, as its header allows.
    pub keep_buffer_ids: extern "C" fn(),
    /// Lets CUDA's kernels touch any host memory.
    pub use_hmm: extern "C" fn(),
    pub treat_unlisted: extern "C" fn(Unlisted),
    /// Makes the calls that order copies fail with a code; 0 ends that.
    pub fail_sync: extern "C" fn(c_int),
    /// Allocates as another client of HSA would.
    pub foreign_alloc: extern "C" fn(usize) -> usize,
    pub calls: extern "C" fn() -> u64,
    pub is_started: extern "C" fn() -> bool,
}

impl StandIn {
    /// `None` for a real driver.
    pub fn of(library: Library) -> Option<Self> {
        // SAFETY: the types are those of `heap.h`.
        unsafe {
            Some(Self {
                fail: library.optional(c"standin_fail")?,
                shut_down: library.optional(c"standin_shut_down")?,
                name_pools: library.optional(c"standin_name_pools")?,
                lack_dma_buf: library.optional(c"standin_lack_dma_buf")?,
                keep_buffer_ids: library.optional(c"standin_keep_buffer_ids")?,
                use_hmm: library.optional(c"standin_use_hmm")?,
                treat_unlisted: library.optional(c"standin_treat_unlisted")?,
                fail_sync: library.optional(c"standin_fail_sync")?,
                foreign_alloc: library.optional(c"standin_foreign_alloc")?,
                calls: library.optional(c"standin_calls")?,
                is_started: library.optional(c"standin_is_started")?,
            })
        }
    }
}
