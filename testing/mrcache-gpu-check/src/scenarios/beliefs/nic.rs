//! How the first RDMA device takes the GPU's memory. These are skipped on a machine without one.

use super::{needs, shown};
use crate::gpu::Gpu;
use crate::rig::{ACCESS, LARGE, MIB, skip};
use crate::standin::StandIn;
use anyhow::{Context, Result, ensure};
use mrcache::{Access, Cache, Config, Registrar};
use verbs_reg::{Domain, Verbs};

fn open(gpu: &Gpu) -> Result<Cache<Verbs>> {
    let can_be_pinned =
        StandIn::of(gpu.library()).is_none() || std::env::var_os("STANDIN_PEER_MEMORY").is_some();
    needs(can_be_pinned, "memory that a NIC can pin")?;
    let domain = Domain::open_first().or_else(skip)?;
    Ok(Cache::new(Verbs::new(domain), Config::from_env()?.with_options("max_bytes=inf")?)?)
}

/// The kibibytes that the kernel has charged to the lock limit.
fn pinned() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).context("no VmPin")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

/// The kernel charges peer memory to the lock limit, and a dma-buf not.
pub fn lock_limit(gpu: &Gpu) -> Result<()> {
    let (cache, addr) = (open(gpu)?, gpu.alloc(LARGE)?);
    let before = pinned()?;
    let _handle = cache.acquire_addr(addr, LARGE, ACCESS)?;
    let (charged, is_peer_memory) = (pinned()? - before, cache.registrar().locks_device_memory());
    println!("registered as peer memory: {is_peer_memory}; {charged} KiB were charged");
    ensure!((charged >= LARGE / 1024) == is_peer_memory);
    Ok(())
}

/// Sending more mapped memory than the smallest BAR1 holds, which is 256 MiB, never fails.
pub fn full_bar1(gpu: &Gpu) -> Result<()> {
    const SEGMENT: usize = 20 * MIB;
    const PAIRS: usize = 8;
    let (cache, addr) = (open(gpu)?, gpu.map_many(2 * PAIRS, SEGMENT).or_else(skip)?);
    let send = |n| cache.acquire_addr(addr + 2 * n * SEGMENT, 2 * SEGMENT, ACCESS).map(drop);
    let sent = (0..PAIRS).try_for_each(send);
    let counters = cache.counters();
    println!("{} evictions; {} MiB stay", counters.evictions, counters.pinned_bytes / MIB as u64);
    Ok(sent?)
}

/// Each right is granted, or the error names it.
pub fn rights(gpu: &Gpu) -> Result<()> {
    let (cache, addr) = (open(gpu)?, gpu.alloc(LARGE)?);
    println!("a read's target needs {:?}", cache.registrar().domains()[0].read_target_access());
    for right in [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        let (name, asked) = (format!("{right:?}"), cache.acquire_addr(addr, LARGE, right));
        if let Err(error) = shown(&name, asked.map(drop).map_err(Into::into)) {
            ensure!(error.to_string().contains(&format!("grant {name}")), "it is not named");
        }
        cache.flush()?;
    }
    Ok(())
}
