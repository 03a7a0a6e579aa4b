//! Where allocations lie: side by side, on two devices, beyond 4 GiB.

use crate::rig::{LARGE, MIB, Rig, SMALL, same, skip};
use crate::vendor::Vendor;
use anyhow::{Result, ensure};
use mrcache::AddrRange;

/// The first of two allocations of `len` bytes that touch.
fn adjacent(rig: &Rig, len: usize) -> Result<usize> {
    let all = (0..16).map(|_| rig.gpu().alloc(len)).collect::<Result<Vec<_>>>()?;
    let first = all.iter().find(|&addr| all.contains(&(addr + len)));
    first.map_or_else(|| skip("the driver puts no two allocations side by side"), |&addr| Ok(addr))
}

pub fn neighbours(rig: &Rig) -> Result<()> {
    for len in [LARGE, SMALL] {
        let left = adjacent(rig, len)?;
        let right = left + len;
        // Inwards from the border, in overlapping steps, which invite a merge.
        for size in (1..=8).map(|eighths| eighths * len / 8) {
            for (addr, start) in [(right - size, left), (right, right)] {
                let (range, whole) =
                    (rig.cached(addr, size)?.range(), AddrRange::saturating(start, len));
                ensure!(whole.contains(range), "{range} reaches out of {whole}");
            }
        }
        let kept = rig.cached(right, len)?;
        rig.gpu().free(left)?;
        rig.cache.reclaim()?;
        same(kept, &rig.acquire(right, len)?)?;
    }
    Ok(())
}

pub fn merge(vendor: Vendor) -> Result<()> {
    let rig = Rig::new(vendor, "background=off,whole_allocations=off")?;
    // Odd in size, so that the last page is not all its own.
    let len = 3 * MIB + SMALL;
    let addr = rig.gpu().alloc(len)?;
    rig.cached(addr, 2 * MIB)?;
    let range = rig.cached(addr + MIB, len - MIB)?.range();
    ensure!(range == AddrRange::saturating(addr, len), "the merge of all of it is {range}");
    rig.gpu().free(addr)?;
    rig.alloc_at(addr, len)?;
    let range = rig.cached(addr + MIB, MIB)?.range();
    ensure!(range.len() == MIB, "{range} took in the entry of a freed allocation");
    Ok(())
}

pub fn spanning(rig: &Rig) -> Result<()> {
    let left = adjacent(rig, LARGE)?;
    rig.cached(left, LARGE)?;
    rig.cached(left + LARGE, LARGE)?;
    rig.expect_uncached(left + LARGE - SMALL, 2 * SMALL, "beyond its device allocation")?;
    let why = rig.acquire(left, 2 * LARGE)?.key().no_dma_buf.clone();
    ensure!(why.is_some(), "one dma-buf was exported for two allocations");
    Ok(())
}

pub fn two_devices(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu();
    if gpu.devices()? < 2 {
        return skip("there is one device");
    }
    let (first, _) = rig.alloc_cached(LARGE)?;
    gpu.use_device(1)?;
    let (second, before) = (gpu.alloc(LARGE)?, gpu.thread_state()?);
    rig.cache.flush()?;
    let (ours, other) = (rig.cached(second, LARGE)?, rig.cached(first, LARGE)?);
    ensure!((other.location().device, ours.location().device) == (Some(0), Some(1)));
    ensure!(other.key().no_dma_buf.is_some() == ours.key().no_dma_buf.is_some());
    ensure!(gpu.thread_state()? == before, "the thread's context was changed");
    rig.expect_host_caching()?;

    // The address may move to the other device.
    gpu.free(first)?;
    let device = rig.cached(gpu.alloc(LARGE)?, LARGE)?.location().device;
    ensure!(device == Some(1), "memory of device 1 is on {device:?}");
    Ok(())
}

pub fn two_vendors(cuda: &Rig) -> Result<()> {
    let hip = Rig::new(Vendor::Hip, "monitors=auto").or_else(|_| skip("there is no HIP device"))?;
    for (owner, other) in [(cuda, &hip), (&hip, cuda)] {
        let (addr, _) = owner.alloc_cached(LARGE)?;
        let error = other.device_error(addr)?;
        ensure!(error.contains("does not know"), "the error is: {error}");
        owner.expect_host_caching()?;
    }
    Ok(())
}

pub fn above_4_gib(rig: &Rig) -> Result<()> {
    let len = 4096 * MIB + LARGE;
    let addr = rig.gpu().alloc(len).or_else(skip)?;
    let tail = rig.cached(addr + len - MIB, MIB)?;
    let whole = rig.cached(addr, len)?;
    ensure!(whole.range().len() == len, "the entry is {}", whole.range());
    rig.gpu().free(addr)?;
    rig.cache.reclaim()?;
    ensure!(tail.is_retired() && whole.is_retired(), "the free did not reach all of it");
    Ok(())
}

/// The registrar checks each dma-buf that it gets.
pub fn dma_buf(rig: &Rig) -> Result<()> {
    let descriptors = || std::fs::read_dir("/proc/self/fd").map(Iterator::count);
    let mut refusal = None;
    let mut round = || -> Result<()> {
        let all = [SMALL, SMALL, LARGE].map(|len| rig.gpu().alloc(len).map(|addr| (addr, len)));
        for allocation in all {
            let (addr, len) = allocation?;
            for (offset, len) in [(len - 100, 100), (1, 1), (0, len)] {
                let why = rig.cached(addr + offset, len)?.key().no_dma_buf.clone();
                refusal = refusal.take().or(why);
            }
            rig.gpu().free(addr)?;
        }
        Ok(rig.cache.reclaim()?)
    };
    round()?; // A driver opens some files on first use.
    let before = descriptors()?;
    (0..20).try_for_each(|_| round())?;
    ensure!(descriptors()? == before, "{before} descriptors became {}", descriptors()?);
    match refusal {
        Some(why) if why.contains("needs") => skip(why),
        Some(why) => anyhow::bail!(why),
        None => Ok(()),
    }
}
