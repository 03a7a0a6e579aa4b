//! The calls to the driver that a hit on mapped GPU memory makes, as the stand-in CUDA counts them.

use crate::REQUEST;
use crate::contender::counting_cache;
use anyhow::{Result, ensure};
use mrcache::Access;
use std::mem::ManuallyDrop;

/// The size of PyTorch's expandable segments.
const SEGMENT: usize = 20 << 20;
const HITS: u64 = 100;

/// For a buffer of `count` mappings: the calls of a hit on all of it, and of one on its first page.
pub fn driver_calls(options: &str, count: usize) -> Result<Vec<f64>> {
    // SAFETY: the library is the stand-in, whose source gives these types. It is never unloaded.
    let (map_many, calls) = unsafe {
        let driver = ManuallyDrop::new(libloading::Library::new("libcuda.so.1")?);
        (
            *driver.get::<extern "C" fn(usize, usize) -> usize>(b"standin_map_many")?,
            *driver.get::<extern "C" fn() -> u64>(b"standin_calls")?,
        )
    };
    // A sweep of the background thread would be counted too.
    let cache = counting_cache(&format!("{options},background=off"), usize::MAX)?;
    let addr = map_many(count, SEGMENT);
    let acquire = |len| cache.acquire_addr(addr, len, Access::LOCAL_READ).map(drop);
    let mut figures = Vec::new();
    for len in [count * SEGMENT, REQUEST] {
        // The registrar passes for peer memory, so a part of the buffer gets an entry of its own.
        acquire(len)?;
        let before = calls();
        (0..HITS).try_for_each(|_| acquire(len))?;
        figures.push((calls() - before) as f64 / HITS as f64);
    }
    ensure!(cache.counters().misses == count.min(2) as u64, "not all were hits");
    Ok(figures)
}
