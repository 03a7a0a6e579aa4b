//! An allocator that tells the cache what it frees, so that nothing need be patched or watched.

use mrcache::monitor::manual;
use mrcache::{Access, AddrRange, Cache, Config};
use std::alloc::{GlobalAlloc, Layout, System};
use std::error::Error;
use uring_reg::Uring;

/// Stands for your own allocator. One that knows when it gives pages back to the system can
/// report just those, and keep its registrations across `free`.
struct Reporting;

// SAFETY: `System` does the work, and `report` neither allocates nor unwinds.
// The provided `realloc` goes through `dealloc`.
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // First, as another thread may be given the address the moment that it is free.
        manual::report(AddrRange::saturating(block as usize, layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

fn main() -> Result<(), Box<dyn Error>> {
    // `manual` believes us: from now on we may acquire only memory from this allocator.
    let cache = Cache::new(Uring::new()?, Config::from_env()?.with_monitors("manual")?)?;

    let buffer = vec![1_u8; 256 << 10];
    drop(cache.acquire(&buffer, Access::LOCAL_WRITE)?);
    let region = cache.acquire(&buffer, Access::LOCAL_WRITE)?;
    println!("acquired twice: {} miss, {} hit", cache.counters().misses, cache.counters().hits);
    assert!(cache.counters().hits == 1 && !region.is_retired());

    drop(buffer);
    println!("freed: the entry for {} is retired: {}", region.range(), region.is_retired());
    assert!(region.is_retired());
    Ok(())
}
