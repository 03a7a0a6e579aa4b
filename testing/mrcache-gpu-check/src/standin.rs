//! The controls that only a stand-in driver has (`standins/heap.h`).

use monitor_gpu::Library;
use std::ffi::c_int;

pub struct StandIn {
    /// Makes queries about pointers fail with a code; 0 ends that.
    pub fail: extern "C" fn(c_int),
    pub shut_down: extern "C" fn(),
    /// Makes HIP name the pool of an allocation.
    pub name_pools: extern "C" fn(),
    /// Makes CUDA's devices unable to export.
    pub lack_dma_buf: extern "C" fn(),
    /// Allocates as another client of HSA would.
    pub foreign_alloc: extern "C" fn(usize) -> usize,
    pub calls: extern "C" fn() -> u64,
    pub is_started: extern "C" fn() -> bool,
}

impl StandIn {
    /// `None` for a real driver.
    pub fn of(library: &Library) -> Option<Self> {
        // SAFETY: the types are those of `heap.h`.
        unsafe {
            Some(Self {
                fail: library.function("standin_fail").ok()?,
                shut_down: library.function("standin_shut_down").ok()?,
                name_pools: library.function("standin_name_pools").ok()?,
                lack_dma_buf: library.function("standin_lack_dma_buf").ok()?,
                foreign_alloc: library.function("standin_foreign_alloc").ok()?,
                calls: library.function("standin_calls").ok()?,
                is_started: library.function("standin_is_started").ok()?,
            })
        }
    }
}
