//! Chooses, by its name, a monitor that `mrcache` has never heard of.

// Naming the crate keeps it, and so its monitor, in the program.
use monitor_example::Block;
use mrcache::{Access, Cache, Config, UncachedReason};
use std::error::Error;
use uring_reg::Uring;

fn main() -> Result<(), Box<dyn Error>> {
    let cache = Cache::new(Uring::new()?, Config::from_env()?.with_monitors("blocks")?)?;
    println!("monitors: {:?}", Vec::from_iter(cache.monitors()));

    let block = Block::new(64 << 10)?;
    drop(cache.acquire(block.bytes(), Access::LOCAL_WRITE)?);
    let region = cache.acquire(block.bytes(), Access::LOCAL_WRITE)?;
    assert!(cache.counters().hits == 1 && !region.is_retired());
    drop(block);
    assert!(region.is_retired());
    println!("a block is cached until it is dropped");

    let other = vec![0_u8; 4096];
    let why = cache.acquire(&other, Access::LOCAL_WRITE)?.uncached().ok_or("it was cached")?;
    assert_eq!(why.reason(), UncachedReason::Unwatchable);
    println!("a vector is served uncached: {why}");
    Ok(())
}
