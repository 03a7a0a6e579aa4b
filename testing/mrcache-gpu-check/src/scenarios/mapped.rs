//! Memory that is mapped piece by piece, as by PyTorch's expandable segments and by NCCL.
//!
//! These scenarios do not trust the driver's IDs. They know when they changed a mapping, and
//! expect a registration from after that.

use super::beliefs::mappings::describe;
use crate::gpu::Backing;
use crate::rig::{GRANULE, Handle, LARGE, MIB, Rig, SMALL, same, skip};
use crate::standin::{StandIn, Unlisted};
use crate::vendor::Vendor;
use anyhow::{Result, ensure};
use mrcache::Registrar;

pub fn segments(rig: &Rig, count: usize) -> Result<usize> {
    if !rig.gpu().numbers_mappings()? {
        return skip("needs HIP 6.2");
    }
    rig.gpu().map_many(count, GRANULE).or_else(skip)
}

fn expect_newer(handle: &Handle, old: u64) -> Result<()> {
    ensure!(handle.key().serial > old, "STALE: {} was registered too long ago", handle.range());
    Ok(())
}

pub fn one_mapping(rig: &Rig) -> Result<()> {
    let addr = rig.gpu().map_many(1, LARGE).or_else(skip)?;
    if !rig.gpu().numbers_mappings()? {
        return rig.expect_uncached(addr + SMALL, MIB, "mapping");
    }
    let old = rig.cached(addr + SMALL, MIB)?;
    rig.gpu().remap(addr, LARGE)?;
    expect_newer(&rig.cached(addr + SMALL, MIB)?, old.key().serial)?;
    ensure!(old.is_retired(), "the old mapping's entry is not retired");
    Ok(())
}

/// Whichever mapping is replaced, the whole registration goes: a peer-memory module revokes it.
pub fn any_segment(rig: &Rig) -> Result<()> {
    const COUNT: usize = 5;
    let start = segments(rig, COUNT)?;
    let (addr, len) = (start + MIB, COUNT * GRANULE - 2 * MIB);
    for replaced in 0..COUNT {
        for asked in [len, SMALL] {
            let old = rig.cached(addr, len)?.key().serial;
            rig.gpu().remap(start + replaced * GRANULE, GRANULE)?;
            expect_newer(&rig.acquire(addr, asked)?, old)?;
            rig.cache.reclaim()?;
            ensure!(!rig.is_live(old), "the old mapping stays registered");
            rig.cache.flush()?;
        }
    }
    Ok(())
}

pub fn under_one_buffer_id(rig: &Rig) -> Result<()> {
    (rig.standin()?.keep_buffer_ids)();
    any_segment(rig)
}

/// However a driver treats the attributes that its header does not list, and whatever it gives a
/// buffer ID to, mapped memory is served and is fresh. It is cached unless nothing tells mappings apart.
pub fn without_attributes(vendor: Vendor) -> Result<()> {
    use Unlisted::*;
    let standin = vendor.load().and_then(StandIn::of);
    let standin = standin.map_or_else(|| skip("needs a stand-in driver"), Ok)?;
    for how in [Answered, IgnoredInLists, RefusedInLists, Refused] {
        for has_one_id in [false, true] {
            let try_it = || {
                (standin.treat_unlisted)(how);
                has_one_id.then(|| (standin.keep_buffer_ids)());
                let rig = Rig::new(vendor, "background=off")?;
                if how == Refused && has_one_id {
                    return rig.expect_uncached(segments(&rig, 2)?, GRANULE, "a mapping");
                }
                any_segment(&rig).and_then(|()| one_mapping(&rig))
            };
            testkit::in_fork(|| try_it().unwrap_or_else(|why| panic!("{how:?}: {why}")));
        }
    }
    Ok(())
}

/// An unmap takes the entries that touch the mapping, and no others.
pub fn hole(rig: &Rig) -> Result<()> {
    let addr = segments(rig, 4)?;
    let (kept, lost) = (rig.cached(addr, GRANULE)?, rig.cached(addr + GRANULE, 3 * GRANULE)?);
    rig.gpu().unmap(addr + 2 * GRANULE, GRANULE)?;
    rig.expect_uncached(addr + GRANULE, 3 * GRANULE, "beyond its device allocation")?;
    ensure!(lost.is_retired(), "the entry with a hole is not retired");
    rig.cached(addr + 3 * GRANULE, GRANULE)?;
    rig.cache.reclaim()?;
    same(kept, &rig.acquire(addr, GRANULE)?).map(drop)
}

/// Tensors that share a segment, or a page, do not push each other out of the cache.
pub fn overlapping(rig: &Rig) -> Result<()> {
    let addr = segments(rig, 6)?;
    let len = GRANULE + MIB + SMALL;
    let tensors =
        [(addr, len), (addr + len, len), (addr + 2 * len, len), (addr + MIB, 4 * GRANULE)];
    let send_all = || tensors.iter().try_for_each(|&(addr, len)| rig.acquire(addr, len).map(drop));
    send_all().and_then(|()| send_all())?;
    let misses = rig.cache.counters().misses;
    send_all()?;
    ensure!(rig.cache.counters().misses == misses, "the tensors never settle in the cache");
    Ok(())
}

pub fn idle_entry(rig: &Rig) -> Result<()> {
    let addr = segments(rig, 3)?;
    let serial = rig.cached(addr, 3 * GRANULE)?.key().serial;
    rig.gpu().unmap(addr + 2 * GRANULE, GRANULE)?;
    rig.await_unpin(serial)
}

/// PyTorch reserves far more than it uses, maps 20 MiB at a time as tensors need it, keeps the
/// handles, and unmaps the segments that are free when it runs short.
pub fn expandable_segments(rig: &Rig) -> Result<()> {
    const SEGMENT: usize = 20 * MIB;
    const COUNT: usize = 16;
    segments(rig, 1)?;
    let (gpu, mut random) = (rig.gpu(), fastrand::Rng::with_seed(19));
    let start = gpu.reserve(32 * COUNT * SEGMENT)?;
    // Each mapped segment's handle, and the first serial number that is not older than it.
    let mut mapped: [Option<(usize, u64)>; COUNT] = [None; COUNT];
    let unmap = |n: usize, (handle, _)| {
        gpu.unmap(start + n * SEGMENT, SEGMENT).and_then(|()| gpu.release(handle))
    };
    let touched =
        |addr: usize, len: usize| (addr - start) / SEGMENT..(addr + len - start).div_ceil(SEGMENT);
    let mut tensor = || {
        let len = random.usize(1..=3 * SEGMENT / SMALL) * SMALL;
        (start + random.usize(..=(COUNT * SEGMENT - len) / SMALL) * SMALL, len)
    };
    let tensors: Vec<_> = (0..12).map(|_| tensor()).collect();
    for _ in 0..600 {
        let (addr, len) = tensors[random.usize(..tensors.len())];
        for n in touched(addr, len) {
            if mapped[n].is_none() {
                let handle = gpu.create(SEGMENT, Backing::Rdma)?;
                gpu.map_handle(start + n * SEGMENT, SEGMENT, handle)?;
                mapped[n] = Some((handle, rig.cache.registrar().next_serial()));
            }
        }
        let sent = rig.try_acquire(addr, len)?;
        let (range, serial) = (sent.range(), sent.key().serial);
        let is_fresh = |n: usize| mapped[n].is_some_and(|(_, since)| since <= serial);
        // A dma-buf keeps the pages of the mappings that remain.
        let needed = match rig.cache.registrar().uses_only_dmabufs() {
            true => touched(addr, len),
            false => touched(range.start(), range.len()),
        };
        ensure!(needed.into_iter().all(is_fresh), "STALE: {range}");
        drop(sent);
        let n = random.usize(..8 * COUNT);
        mapped.get_mut(n).and_then(Option::take).map(|it| unmap(n, it)).transpose()?;
    }
    let counters = rig.cache.counters();
    println!("{} hits, {} misses", counters.hits, counters.misses);
    ensure!(counters.hits > 2 * counters.misses, "too few were hits");
    (0..COUNT).try_for_each(|n| mapped[n].map_or(Ok(()), |it| unmap(n, it)))?;
    rig.cache.reclaim()?;
    ensure!(rig.cache.registrar().live().is_empty(), "unmapped memory stays registered");
    Ok(())
}

pub fn expandable_with_dma_bufs(rig: &Rig) -> Result<()> {
    super::slices::take_dma_buf_route(rig).and_then(|()| expandable_segments(rig))
}

/// NCCL maps host memory in the same way.
pub fn on_host(rig: &Rig) -> Result<()> {
    let (gpu, addr) = (rig.gpu(), rig.gpu().reserve(LARGE).or_else(skip)?);
    gpu.map_new(addr, LARGE, Backing::Host).or_else(skip)?;
    describe(gpu, "host memory", addr)?;
    let old = rig.try_acquire(addr, LARGE)?;
    println!("it is {} memory; uncached: {:?}", old.location().kind, old.uncached());
    gpu.unmap(addr, LARGE)?;
    gpu.map_new(addr, LARGE, Backing::Host)?;
    expect_newer(&rig.try_acquire(addr, LARGE)?, old.key().serial)
}
