//! How a driver describes mapped memory, and how it exports it.

use super::{needs, shown};
use crate::gpu::{Backing, Gpu};
use crate::rig::{GRANULE, LARGE, MIB, skip};
use crate::vendor::Vendor;
use anyhow::{Context, Result, ensure};
use monitor_core::{AddrRange, Allocation};
use std::time::Duration;

const RDMA_CAPABLE: u32 = 15;
const DEVICE_HAS_RDMA: u32 = 116;
const DEVICE_MAPS_FOR_RDMA: u32 = 110;
const DEVICE_HAS_DMA_BUF: u32 = 124;

/// Prints the driver's attributes of `addr`, and returns what the monitor makes of them.
pub fn describe(gpu: &Gpu, what: &str, addr: usize) -> Result<Option<Allocation>> {
    let cuda = [
        ("type", 2),
        ("context", 1),
        ("device", 9),
        ("buffer", 7),
        ("block", 20),
        ("mapping", 19),
        ("mapping-size", 18),
        ("range", 11),
        ("range-size", 12),
        ("rdma", RDMA_CAPABLE),
        ("pool", 17),
    ];
    let hip = [("buffer", 7), ("range", 11), ("range-size", 12)];
    print!("{what} at {addr:#x}:");
    for (name, which) in gpu.vendor.pick(&cuda[..], &hip) {
        match gpu.attribute_or_zero(addr, *which).or_else(|_| gpu.attribute(addr, *which)) {
            Ok(value) => print!(" {name}={value:#x}"),
            Err(error) => print!(" {name}=({error})"),
        }
    }
    println!();
    Ok(gpu.vendor.device_monitor().classify(addr)?)
}

fn mappings(gpu: &Gpu, count: usize) -> Result<usize> {
    needs(gpu.numbers_mappings()?, "HIP 6.2")?;
    gpu.map_many(count, LARGE).or_else(skip)
}

/// Mappings that touch are told apart, and an address that is unmapped belongs to none.
pub fn have_bounds(gpu: &Gpu) -> Result<()> {
    let addr = mappings(gpu, 3)?;
    gpu.unmap(addr + 2 * LARGE, LARGE)?;
    let [first, second, unmapped] = [("first", 0), ("second", 1), ("unmapped", 2)]
        .map(|(what, n)| describe(gpu, what, addr + n * LARGE + MIB));
    describe(gpu, "an allocation", gpu.alloc(LARGE)?)?;
    for (found, start) in [(first?, addr), (second?, addr + LARGE)] {
        let expected = (true, AddrRange::saturating(start, LARGE));
        ensure!(found.map(|it| (it.is_mapped, it.range)) == Some(expected), "it is {found:x?}");
    }
    ensure!(unmapped?.is_none(), "an unmapped address is still described");
    Ok(())
}

fn expect_new_id(gpu: &Gpu, addr: usize, change: impl Fn() -> Result<()>) -> Result<()> {
    let before = describe(gpu, "before", addr)?.context("the driver does not know the mapping")?;
    let mut seen = vec![before.id];
    for _ in 0..2 {
        change()?;
        let after =
            describe(gpu, "after", addr)?.context("the driver does not know the mapping")?;
        ensure!(!seen.contains(&after.id), "an ID has come back");
        seen.push(after.id);
    }
    Ok(())
}

/// New memory at the address of an old mapping has another ID.
pub fn new_memory(gpu: &Gpu) -> Result<()> {
    let addr = mappings(gpu, 2)? + LARGE;
    expect_new_id(gpu, addr, || gpu.remap(addr, LARGE))
}

/// So has the same memory, if it is mapped again. A peer-memory module has revoked its pages.
pub fn same_memory(gpu: &Gpu) -> Result<()> {
    let (addr, handle) = (mappings(gpu, 2)? + LARGE, gpu.create(LARGE, Backing::Rdma)?);
    let map_again = || gpu.unmap(addr, LARGE).and_then(|()| gpu.map_handle(addr, LARGE, handle));
    map_again()?;
    expect_new_id(gpu, addr, map_again).and(gpu.release(handle))
}

/// So has an allocation from a pool, also once the pool has given its memory back in between.
pub fn pool_ids(gpu: &Gpu) -> Result<()> {
    let addr = gpu.alloc_pooled(LARGE).or_else(skip)?;
    expect_new_id(gpu, addr, || {
        gpu.free_pooled(addr)?;
        needs(gpu.alloc_pooled(LARGE)? == addr, "a pool that hands the address out again")
    })
}

/// Asking for a handle is how the monitor tells a mapping from an allocation.
pub fn handles(gpu: &Gpu) -> Result<()> {
    let (addr, handle) = (gpu.reserve(LARGE).or_else(skip)?, gpu.create(LARGE, Backing::Rdma)?);
    gpu.map_handle(addr, LARGE, handle)?;
    gpu.release(handle)?;
    println!("mapped with the handle {handle:x}");
    let of_mapping = shown("inside the mapping", gpu.handle_at(addr + GRANULE + 1));
    let of_allocation = shown("in an allocation", gpu.handle_at(gpu.alloc(LARGE)?));
    let _ = shown("in a pool", gpu.alloc_pooled(LARGE).and_then(|addr| gpu.handle_at(addr)));
    ensure!(of_mapping.is_ok() && of_allocation.is_err(), "the handle does not tell them apart");
    Ok(())
}

/// The advice after a failed registration rests on this attribute.
pub fn rdma_capable(gpu: &Gpu) -> Result<()> {
    let has_rdma = shown("GPUDirect RDMA", gpu.device_has(DEVICE_HAS_RDMA))?;
    let maps_for_rdma = shown("also for mappings", gpu.device_has(DEVICE_MAPS_FOR_RDMA))?;
    let (for_rdma, plain) = (mappings(gpu, 1)?, gpu.reserve(LARGE)?);
    gpu.map_new(plain, LARGE, Backing::Plain)?;
    let mut is_right = true;
    for (what, addr, expected) in [
        ("an allocation", gpu.alloc(LARGE)?, has_rdma),
        ("a mapping for RDMA", for_rdma, maps_for_rdma),
        ("another mapping", plain, false),
        ("a pool", gpu.alloc_pooled(LARGE)?, false),
    ] {
        describe(gpu, what, addr)?;
        let _ = shown("  its dma-buf", gpu.export(addr, LARGE).map(drop));
        is_right &= (gpu.attribute(addr, RDMA_CAPABLE).or_else(skip)? != 0) == expected;
    }
    ensure!(is_right, "other kinds of memory are fit for RDMA than we expect");
    Ok(())
}

fn needs_dma_buf(gpu: &Gpu) -> Result<()> {
    needs(gpu.vendor == Vendor::Cuda && gpu.device_has(DEVICE_HAS_DMA_BUF)?, "dma-buf support")
}

/// One dma-buf covers parts of several mappings, unless there is a hole between them.
pub fn dma_buf_spans(gpu: &Gpu) -> Result<()> {
    needs_dma_buf(gpu)?;
    let addr = mappings(gpu, 3)?;
    let export = |what, skipped: usize| {
        shown(what, gpu.export(addr + skipped, 3 * LARGE - 2 * skipped).map(drop))
    };
    let (whole, inner) = (export("three mappings", 0), export("their inner pages", 1 << 16));
    gpu.unmap(addr + LARGE, LARGE)?;
    ensure!(export("with a hole", 0).is_err(), "a hole was exported");
    whole.and(inner)
}

/// A registration holds a dma-buf, which is why an allocator needs `reclaim_freed`.
pub fn dma_buf_keeps(gpu: &Gpu) -> Result<()> {
    const LEN: usize = 128 * MIB;
    needs_dma_buf(gpu)?;
    let comes_back_on_close = |what: &str, addr, free: &dyn Fn() -> Result<()>| {
        let (dma_buf, before) = (gpu.export(addr, LEN)?, gpu.room()?);
        let gained = || anyhow::Ok(gpu.room()?.saturating_sub(before) / MIB);
        free()?;
        let freed = gained()?;
        drop(dma_buf);
        let closed = gained()?;
        std::thread::sleep(Duration::from_millis(100));
        let later = gained()?;
        println!("{what}: {freed} MiB are back once freed, {closed} once closed, {later} later");
        anyhow::Ok(freed < LEN / MIB / 2 && closed > LEN / MIB / 2)
    };
    let (allocation, mapping) = (gpu.alloc(LEN)?, gpu.map_many(1, LEN)?);
    let both = comes_back_on_close("an allocation", allocation, &|| gpu.free(allocation))?
        & comes_back_on_close("a mapping", mapping, &|| gpu.unmap(mapping, LEN))?;
    ensure!(both, "the memory does not come back when its dma-buf is closed");
    Ok(())
}
