//! The kinds of memory that a driver hands out.

use super::beliefs::kernels::needs_hmm;
use crate::gpu::{Backing, Gpu};
use crate::rig::{ACCESS, LARGE, MIB, Rig, SMALL, same, skip};
use crate::vendor::Vendor;
use anyhow::{Context, Result, ensure};
use mrcache::{AcquireOptions, AddrRange, Capabilities, ErrorKind, MemoryKind, classify};
use std::time::Duration;

fn expect(addr: usize, kind: MemoryKind, device: Option<u32>) -> Result<()> {
    let found = classify(addr)?;
    ensure!((found.kind, found.device) == (kind, device), "{kind} memory is {found:?}");
    Ok(())
}

pub fn classification(rig: &Rig) -> Result<()> {
    let (gpu, host) = (rig.gpu(), vec![0u8; SMALL]);
    let device = gpu.alloc(LARGE)?;
    let before = gpu.thread_state()?;
    for addr in [device, device + 1, device + LARGE - 1] {
        expect(addr, rig.vendor.kind(), Some(0))?;
    }
    for addr in [0, 1, host.as_ptr() as usize, &raw const device as usize] {
        expect(addr, MemoryKind::Host, None)?;
    }
    rig.cached(device, LARGE)?;
    // A wrongly stated kind is an error, whether or not the memory is cached.
    for addr in [host.as_ptr() as usize, rig.expect_host_caching()?.range().start()] {
        let error = rig.device_error(addr)?;
        ensure!(error.contains("does not know"), "the error is: {error}");
    }
    let stated = AcquireOptions::new().kind(rig.vendor.kind());
    let serial = rig.cache.acquire_with(device, LARGE, ACCESS, stated)?.key().serial;
    ensure!(serial == rig.acquire(device, LARGE)?.key().serial, "stating the kind cost a hit");
    gpu.free(device)?;
    expect(device, MemoryKind::Host, None)?;
    rig.cache.reclaim()?;
    ensure!(gpu.thread_state()? == before, "the thread's context was changed");
    Ok(())
}

pub fn pinned_host(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu();
    let registered = Vec::leak(vec![1u8; MIB]).as_ptr() as usize;
    gpu.pin(registered, MIB)?;
    expect(registered + MIB / 2, MemoryKind::PinnedHost, None)?;
    same(rig.try_acquire(registered, MIB)?, &rig.try_acquire(registered, MIB)?)?;

    let addr = gpu.alloc_pinned(LARGE)?;
    expect(addr, MemoryKind::PinnedHost, None)?;
    let handle = rig.try_acquire(addr, LARGE)?;
    ensure!(handle.location().kind == MemoryKind::PinnedHost, "it is {:?}", handle.location());
    gpu.free_pinned(addr)?;
    match handle.uncached() {
        Some(why) => println!("the driver's own is served uncached: {why}"),
        None => ensure!(handle.is_retired(), "no monitor of host memory saw the driver free it"),
    }
    Ok(())
}

pub fn managed(rig: &Rig) -> Result<()> {
    let addr = rig.gpu().alloc_managed(LARGE).or_else(skip)?;
    ensure!(classify(addr)?.kind == MemoryKind::Managed, "it is {:?}", classify(addr));
    let error = rig.try_acquire(addr + SMALL, SMALL).err().context("it was registered")?;
    ensure!(error.kind() == ErrorKind::ManagedMemory, "the error is: {error}");
    ensure!(rig.cache.registrar().live().is_empty(), "something stays registered");
    Ok(())
}

pub fn managed_if_declared(vendor: Vendor) -> Result<()> {
    let rig = Rig::declaring(vendor, "", Capabilities::new().managed_memory())?;
    let (addr, plain) = (rig.gpu().alloc_managed(LARGE).or_else(skip)?, AcquireOptions::new());
    let old = rig.try_acquire(addr, SMALL)?;
    ensure!(old.location().kind == MemoryKind::Managed, "it is {:?}", old.location());
    for options in [plain, plain.kind(MemoryKind::Managed), plain.kind(vendor.kind())] {
        let slice = rig.cache.acquire_with(addr + MIB, SMALL, ACCESS, options)?;
        ensure!(slice.key().serial == old.key().serial, "with {options:?} it was no hit");
    }
    drop(rig.cache.acquire_with(addr, SMALL, ACCESS, plain.uncached())?);
    rig.gpu().free(addr)?;
    rig.cache.reclaim()?;
    ensure!(old.is_retired(), "STALE: the free was not noticed");
    Ok(())
}

/// A transport that hears of frees by itself spares its hits the driver.
pub fn reported(rig: &Rig) -> Result<()> {
    let (calls, addr) = (rig.standin()?.calls, rig.gpu().alloc(LARGE)?);
    let options = AcquireOptions::new().reported_device(rig.vendor.kind(), 0);
    let acquire = || rig.cache.acquire_with(addr, LARGE, ACCESS, options);
    let (first, before) = (acquire()?, calls());
    ensure!(acquire()?.key().serial == first.key().serial && calls() == before);
    mrcache::monitor::manual::report(AddrRange::saturating(addr, LARGE));
    ensure!(acquire()?.key().serial != first.key().serial, "STALE: the report was not heard");
    Ok(())
}

pub fn pool(rig: &Rig) -> Result<()> {
    let mut previous = None;
    for _ in 0..3 {
        let addr = rig.gpu().alloc_pooled(LARGE).or_else(skip)?;
        if rig.vendor == Vendor::Hip && rig.gpu().names_pool(addr) {
            rig.expect_uncached(addr, LARGE, "pool")?;
        } else {
            let serial = Some(rig.cached(addr, LARGE)?.key().serial);
            ensure!(serial != previous, "STALE: the entry has outlived its allocation");
            previous = serial;
        }
        rig.gpu().free_pooled(addr)?;
    }
    Ok(())
}

pub fn pool_named(rig: &Rig) -> Result<()> {
    (rig.standin()?.name_pools)();
    rig.alloc_cached(LARGE)?;
    rig.expect_uncached(rig.gpu().alloc_pooled(LARGE)?, LARGE, "pool")
}

/// HIP gives one ID to all memory of HSA's other clients.
pub fn foreign_memory(rig: &Rig) -> Result<()> {
    rig.expect_uncached((rig.standin()?.foreign_alloc)(LARGE), LARGE, "did not allocate")
}

/// Whichever monitors run, a kernel can still touch host memory that has been sent.
pub fn malloc_in_kernel(vendor: Vendor) -> Result<()> {
    let gpu = Gpu::open(vendor)?;
    needs_hmm(&gpu)?;
    monitor_uffd::MONITOR.start().or_else(skip)?;
    let kernel = gpu.load_kernel()?;
    for options in ["monitors=auto", "monitors=memhooks+uffd", "monitors=uffd", "strict=on"] {
        let rig = Rig::without_driver(vendor, options)?;
        let buffer = Vec::leak(vec![2u8; LARGE]).as_ptr() as usize;
        let why = rig.try_acquire(buffer, LARGE)?.uncached();
        let is_explained = why.is_some_and(|why| why.detail().contains("HMM"));
        ensure!(is_explained || options != "monitors=uffd", "under {options}: {why:?}");
        let touched =
            gpu.launch(kernel, buffer + MIB, Duration::ZERO).and_then(|()| gpu.synchronize());
        touched.with_context(|| format!("under {options}"))?;
    }
    Ok(())
}

/// What the error says when a NIC cannot pin each kind of memory.
pub fn advice(rig: &Rig) -> Result<()> {
    const DEVICE_MAPS_FOR_RDMA: u32 = 110;
    let (gpu, monitor) = (rig.gpu(), rig.vendor.device_monitor());
    if !gpu.device_has(DEVICE_MAPS_FOR_RDMA)? {
        return skip("needs GPUDirect RDMA");
    }
    let (fit, partly_fit) = (gpu.map_many(2, LARGE / 2)?, gpu.reserve(LARGE)?);
    gpu.map(partly_fit, LARGE / 2)?;
    gpu.map_new(partly_fit + LARGE / 2, LARGE / 2, Backing::Plain)?;
    for (addr, words) in [
        (gpu.alloc(LARGE)?, None),
        (fit, None),
        (partly_fit, Some("gpuDirectRDMACapable")),
        (gpu.alloc_pooled(LARGE)?, Some("only through a dma-buf")),
    ] {
        let allocation = monitor.classify_range(AddrRange::saturating(addr, LARGE))?;
        let said = monitor.obstacle(&allocation.context("the driver does not know its memory")?);
        let fits = said.zip(words).map_or(said == words, |(said, words)| said.contains(words));
        ensure!(fits, "the advice is {said:?}, not {words:?}");
    }
    Ok(())
}
